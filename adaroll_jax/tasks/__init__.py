"""Questions, prompts, tokenizers and answer checking."""
