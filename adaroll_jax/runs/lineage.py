"""Which rows a run trains on, and which the runs before it did, so that it can be branched."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from adaroll_jax.data.identity import row_key
from adaroll_jax.data.question import Question
from adaroll_jax.runs.records import read_record


class Lineage(NamedTuple):
    """What rows.json holds. It has digests, and no text of the rows."""

    rows: list[str]  # in the allocator's order, each as "question:answer"
    inherited: list[str]  # the questions that earlier runs trained on
    demonstrated: Sequence[str] = ()  # those that this run was fine-tuned on
    # Of the demonstrations that this run or an earlier one learnt last: "tokens" and "file".
    learnt: dict[str, str] | None = None

    @classmethod
    def of(cls, training: Sequence[Question], inherited: set[str]) -> Self:
        def digest(question: Question) -> str:
            answers = json.dumps([question.answer, question.other_answers])
            return f"{row_key(question)}:{hashlib.sha256(answers.encode()).hexdigest()[:8]}"

        return cls(list(map(digest, training)), sorted(inherited))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        record = read_record(path, lambda x: "".join(x["rows"] + x["inherited"]))
        if record is None:
            return None
        return cls(**{name: x for name, x in record.items() if name in cls._fields})

    def trained(self) -> set[str]:
        return {row.partition(":")[0] for row in self.rows}.union(self.inherited, self.demonstrated)
