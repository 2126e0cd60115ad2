"""Divides questions into those trained on and those held out."""

import collections
from collections.abc import Container, Mapping

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.data.identity import row_key
from adaroll_jax.data.question import Question
from adaroll_jax.data.reader import Reader
from adaroll_jax.data.sources import Source
from adaroll_jax.rewards.scoring import Rewards
from adaroll_jax.tasks.reading import read_source, read_split
from adaroll_jax.tasks.settings import Data

UNNAMED = ""  # the name of a run's only held-out set
_ALSO_HELD_OUT = "Left out %d training questions that are also held out"

Questions = list[Question]


def split_questions(
    data: Data | Reader,
    rewards: Rewards | None = None,
    source: Source | None = None,
    eval_source: Source | None = None,
    trained: Container[str] = (),
) -> tuple[Questions, dict[str, Questions]]:
    """The training questions, and the sets of held-out ones by name. Sources replace `data`'s.

    The split depends on the questions' text alone, so every seed and strategy gets the same one.
    No question whose `row_key` is among the `trained` is held out.
    """
    reader = data if isinstance(data, Reader) else Reader(data)
    settings, identity = reader.data, reader.identity
    splits = read_source(settings.source if source is None else source, reader, rewards)
    if "train" not in splits:
        raise InputError(f"Data.source {settings.source!r} has no train split")
    offered = splits["train"]
    named = _by_name(settings.eval_source if eval_source is None else eval_source)
    reserved = {
        name: read_split(x, reader, rewards, prefer="test", name=name or "eval_data")
        for name, x in named.items()
    }
    if not reserved and "test" not in splits:
        return _with_a_part_held_out(offered, reader, trained)

    reserved = reserved or {UNNAMED: splits["test"]}
    if trained:
        seen = [q.origin for x in reserved.values() for q in x if row_key(q) in trained]
        warn_of(seen, "%d questions are not held out, since an earlier run trained on them")
        reserved = {k: [q for q in x if row_key(q) not in trained] for k, x in reserved.items()}
    sets = {name: reader.to_evaluate(questions) for name, questions in reserved.items()}
    barred = {identity(question) for questions in reserved.values() for question in questions}
    shared = [question.origin for question in offered if identity(question) in barred]
    if len(shared) == len(offered):
        if eval_source is not None and reader.may_train_on_eval_data():
            return offered, sets
        raise InputError(
            "every training question is also held out, so none is left to train on. Hold out "
            "other rows, or give no Data.eval_source or eval_data to hold out a part of these."
        )
    warn_of(shared, _ALSO_HELD_OUT)
    return [question for question in offered if identity(question) not in barred], sets


def _with_a_part_held_out(
    offered: Questions, reader: Reader, trained: Container[str]
) -> tuple[Questions, dict[str, Questions]]:
    keyed = [(reader.identity(question), question) for question in offered]
    distinct, sizes = dict(keyed), collections.Counter(key for key, _ in keyed)
    fresh = [x for x in sorted(distinct) if not trained or row_key(distinct[x]) not in trained]
    held_out = {key: distinct[key] for key in reader.held_out_part(sizes, fresh)}
    warn_of([q.origin for key, q in keyed if held_out.get(key, q) is not q], _ALSO_HELD_OUT)
    return [q for key, q in keyed if key not in held_out], {UNNAMED: list(held_out.values())}


def _by_name(sources: Source | None) -> Mapping[str, Source]:
    if not isinstance(sources, Mapping):
        return {} if sources is None else {UNNAMED: sources}
    if not sources or not all(isinstance(name, str) and name for name in sources):
        raise InputError("eval_data must be rows, or a dict that gives each set of rows a name")
    return sources
