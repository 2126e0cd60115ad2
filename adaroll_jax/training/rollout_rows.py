"""A rollout as plain data, for callbacks and for the stored samples alike."""

from adaroll_jax.data.question import Question
from adaroll_jax.inference.held_out import for_json
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.training.trainer import Row, Trainer


def question_of(trainer: Trainer, rollouts: Rollouts, index: int) -> Question:
    return trainer.training.questions[rollouts.tally.questions[rollouts.group_id[index]]]


def rollout_row(trainer: Trainer, rollouts: Rollouts, index: int) -> Row:
    """One entry of `Step.rollouts`."""
    question, scores = question_of(trainer, rollouts, index), rollouts.scores
    turns = rollouts.histories[index].transcript if rollouts.histories else []
    return {
        "prompt": question.text if question.prompt is None else question.prompt,
        "response": trainer.sampler.response(rollouts, index),
        "reward": for_json(scores.reward[index]),
        "success": for_json(scores.success[index]),
        "rewards": {name: for_json(x[index]) for name, x in scores.parts.items()},
        "group": int(rollouts.group_id[index]),
        "row": question.row,
        **({"transcript": [turn._asdict() for turn in turns]} if turns else {}),
    }
