"""The figures that a run logs about its rollouts."""

from typing import Any

import numpy as np

from adaroll_jax.evaluation.accuracy import mean_or_none
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.tasks.question import Question


def rollout_metrics(
    rollouts: Rollouts, questions: list[Question], min_group: int
) -> dict[str, Any]:
    tally, outcome = rollouts.tally, rollouts.outcome
    graded = ~np.isnan(outcome)
    asked = tally.sizes > 0  # dynamic sampling is offered more questions than it uses
    levels = [question.level for question, used in zip(questions, asked, strict=True) if used]
    return {
        "group_sizes": tally.sizes[asked].tolist(),
        "successes": tally.successes[asked].tolist(),
        "failures": tally.failures[asked].tolist(),
        **({"levels": levels} if set(levels) != {None} else {}),
        "reward": mean_or_none(outcome[graded]),
        # Only the first min_group rollouts are drawn whatever the outcomes, so only they are fair.
        "accuracy": mean_or_none(outcome[graded & (rollouts.number < min_group)]),
        "mixed_groups": mean_or_none(((tally.successes > 0) & (tally.failures > 0))[asked]),
        "tokens": int(rollouts.length.sum()),
        "cut_off": mean_or_none(~rollouts.stopped),
        "ungraded": int((~graded).sum()),
        "occupancy": int(rollouts.length.sum()) / rollouts.slot_steps,
    }
