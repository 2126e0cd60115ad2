"""Divides questions into those trained on and those held out."""

import collections
import itertools
import logging
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.data.identity import Identity, as_given, last_turn, row_key, whole_row
from adaroll_jax.data.question import Question
from adaroll_jax.data.reading import read_source, read_split
from adaroll_jax.data.settings import Data
from adaroll_jax.data.sources import Source
from adaroll_jax.data.task import as_json
from adaroll_jax.model.settings import TEXT_VERSION
from adaroll_jax.rewards.scoring import Rewards

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 0.2  # of a source that has no test split
UNNAMED = ""  # the name of a run's only held-out set
_ALSO_HELD_OUT = "Left out %d training questions that are also held out"


def split_questions(
    data: Data,
    rewards: Rewards | None = None,
    source: Source | None = None,
    eval_source: Source | None = None,
    text_version: int = TEXT_VERSION,
    trained: Container[str] = (),
) -> tuple[list[Question], dict[str, list[Question]]]:
    """The training questions, and the sets of held-out ones by name. Sources replace `data`'s.

    The split depends on the questions' text alone, so every seed and strategy gets the same one.
    No question whose `row_key` is among the `trained` is held out.
    """
    identity = {1: last_turn, 2: whole_row}.get(
        text_version, partial(as_given, system_prompt=data.system_prompt)
    )
    source = data.source if source is None else source
    splits = read_source(source, data, rewards, text_version=text_version)
    if "train" not in splits:
        raise InputError(f"Data.source {data.source!r} has no train split")
    offered, read = splits["train"], partial(read_split, prefer="test", text_version=text_version)
    reserved = {
        name: read(x, data, rewards, name=name or "eval_data")
        for name, x in _by_name(data.eval_source if eval_source is None else eval_source).items()
    }
    if not reserved and "test" not in splits:
        distinct = {identity(question): question for question in offered}
        size = min(data.eval_size, int(MOST_HELD_OUT * len(distinct)))
        fresh = (x for x in sorted(distinct) if not trained or row_key(distinct[x]) not in trained)
        held_out = {key: distinct[key] for key in itertools.islice(fresh, size)}
        training = [question for question in offered if identity(question) not in held_out]
        twins = [q.origin for q in offered if held_out.get(identity(q), q) is not q]
        warn_of(twins, _ALSO_HELD_OUT)
        return training, {UNNAMED: list(held_out.values())}

    reserved = reserved or {UNNAMED: splits["test"]}
    if trained:
        seen = [q.origin for x in reserved.values() for q in x if row_key(q) in trained]
        warn_of(seen, "%d questions are not held out, since an earlier run trained on them")
        reserved = {k: [q for q in x if row_key(q) not in trained] for k, x in reserved.items()}
    sets = {
        name: sample_of(without_repeats(x, identity), data.eval_size, identity)
        if text_version > 1
        else sorted(x, key=last_turn)[: data.eval_size]
        for name, x in reserved.items()
    }
    barred = {identity(question) for questions in reserved.values() for question in questions}
    shared = [question.origin for question in offered if identity(question) in barred]
    if len(shared) == len(offered):
        if eval_source is not None and text_version < 3:
            return offered, sets
        raise InputError(
            "every training question is also held out, so none is left to train on. Hold out "
            "other rows, or give no Data.eval_source or eval_data to hold out a part of these."
        )
    warn_of(shared, _ALSO_HELD_OUT)
    return [question for question in offered if identity(question) not in barred], sets


def _by_name(sources: Source | None) -> Mapping[str, Source]:
    if not isinstance(sources, Mapping):
        return {} if sources is None else {UNNAMED: sources}
    if not sources or not all(isinstance(name, str) and name for name in sources):
        raise InputError("eval_data must be rows, or a dict that gives each set of rows a name")
    return sources


def without_repeats(questions: list[Question], identity: Identity = as_given) -> list[Question]:
    """Some evaluation files hold each question many times, in place of a number of samples."""
    first: dict[tuple[bytes, str], Question] = {}
    for q in questions:
        graded_by = q.answer if q.needs_answer else str(_unnumbered(as_json(q.row)))
        first.setdefault((identity(q), graded_by), q)
    if len(first) < len(questions):
        logger.warning(
            "%d rows to evaluate hold only %d different questions, so repeats are merged.",
            *(len(questions), len(first)),
        )
    return list(first.values())


def _unnumbered(value: Any) -> Any:
    """Without what only numbers a row, such as verl's extra_info.index."""
    if not isinstance(value, dict):
        return value
    return {k: _unnumbered(x) for k, x in value.items() if k not in ("index", "idx", "uid")}


def sample_of(
    questions: list[Question], size: int, identity: Identity = as_given
) -> list[Question]:
    """The same ones whatever the seed, with every prompt once before any comes twice."""
    counts, ranked = collections.Counter[bytes](), []
    for question in questions:
        counts[key := identity(question)] += 1
        ranked.append(((counts[key], key), question))
    return [question for _, question in sorted(ranked, key=lambda pair: pair[0])[:size]]
