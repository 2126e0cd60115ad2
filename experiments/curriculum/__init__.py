"""The study of docs/study.md: the curriculum against plain GRPO and its rivals."""
