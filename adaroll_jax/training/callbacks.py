"""What a callback sees of a run, and the callback that reports its progress."""

import dataclasses
import functools
import logging
import re

from adaroll_jax.base.progress import CUT_OFF_WARNING, Progress
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.runs.journal import Snapshot
from adaroll_jax.runs.logs import Row
from adaroll_jax.training.diagnostics import rollout_row

logger = logging.getLogger(__name__)

WAITING_WARNING = 2.0  # seconds of a step, if that is also a quarter of it
# The figures beside the progress bar, each shown if the step logged it.
_SHOWN = {
    "teacher_kl": "teacher KL {:.3g}",
    "entropy": "entropy {:.3g}",
    "completion_length": "length {:.1f}",
    "grad_norm": "gradient norm {:.3g}",
    "clipped_tokens": "{:.1%} clipped",
    "turns": "{:.1f} turns",
    "tool_calls": "{} tool calls",
}
_SHOWN_UNLESS_ZERO = {
    "ungraded": "{} ungraded",
    "failed_agents": "{} agents failed",
    "unfinished_episodes": "{} unfinished",
    "malformed_calls": "{} malformed",
    "unknown_tools": "{} to unknown tools",
    "tool_errors": "{} tool errors",
    "tool_timeouts": "{} tool timeouts",
}


@dataclasses.dataclass(eq=False)
class Step:
    """A step that has finished, as a callback sees it.

    Attributes:
        number: the step's number, from 1. It is 0 only for the evaluation before training.
        metrics: its line of metrics.jsonl.
        evaluation: the latest line of eval.jsonl, which has its own "step", or None.
        snapshot: what trackers are sent besides the metrics, at the steps that store it, and
            otherwise None. It has `samples`, `beliefs` and `never_solved`.
    """

    number: int
    metrics: Row
    evaluation: Row | None
    snapshot: Snapshot | None
    _rollouts: list[Rollout]
    stopping: bool = False

    def __repr__(self) -> str:
        return f"Step({self.number})"

    @functools.cached_property
    def rollouts(self) -> list[Row]:
        """A dict for each rollout that the step sampled, with a group's rollouts together.

        Each has `prompt`, `response`, `reward`, `success`, `rewards` (each one's value, by name),
        `group` and `row`. A value that is unknown is None, as `row` is under the maths grader.
        An episode also has a `transcript` of its messages, and its `response` is its last reply.
        """
        return list(map(rollout_row, self._rollouts))

    def stop(self) -> None:
        """Makes this step the last: it is evaluated and saved, and `train` returns."""
        self.stopping = True


class Callback:
    """A callback that also sees evaluations. A plain function of a `Step` sees the steps alone."""

    def __call__(self, step: Step) -> None:
        """Is called after each step, before that step's evaluation."""

    def on_evaluation(self, step: Step) -> None:
        """Is called after each evaluation, which is `step.evaluation`."""


class Reporting(Callback):
    """Puts a step's figures beside the progress bar, and warns of what needs attention."""

    def __init__(self, progress: Progress, *, own_rewards: bool = False) -> None:
        self._progress, self._own_rewards = progress, own_rewards
        self._warned: set[str] = set()
        self._reason = ""

    def __call__(self, step: Step) -> None:
        metrics, sizes = step.metrics, step.metrics["group_sizes"]
        if (reason := metrics.get("allocator_reason", "")) != self._reason:
            self._reason, strategy = reason, f'the strategy is "{metrics["allocator"]}"'
            self._progress.say(f"From step {step.number} {strategy}, because {reason}")
        figure = "reward" if self._own_rewards or metrics["accuracy"] is None else "accuracy"
        value = "unknown" if metrics[figure] is None else f"{metrics[figure]:.2f}"
        status = f"groups of {min(sizes)}" + f" to {max(sizes)}" * (max(sizes) > min(sizes))
        if metrics[figure] is not None or "teacher_kl" not in metrics:
            status = f"{figure} {value}, {status}"
        if "in_play" in metrics:
            status += f", {metrics['in_play']:.0%} of the questions partly solved"
        elif metrics.keys() & {"give_up_after", "likeness"}:
            status += f" on {len(sizes)} questions"
        elif max(sizes) > 1:
            status += f", {metrics['mixed_groups']:.0%} with a gradient"
        self._progress.statuses["Training"] = ", ".join([status, *_diagnostic_figures(metrics)])
        self._warn(metrics)

    def on_evaluation(self, step: Step) -> None:
        row = step.evaluation or {}
        shown = ["pass@1", "pass@8", "teacher_kl"] + ["reward"] * self._own_rewards
        named = [name for name in row if "/" in name and name.rpartition("/")[2] in shown]
        named = [name for name in named if f"{name.rpartition('/')[0]}/questions" in row]
        figures = [f"{x} {row[x]:.3f}" for x in named or shown if row.get(x) is not None]
        figures += [f"{x} {row[x]:.3f}" for x in row if re.fullmatch("rewards/.*/pass@1", x)]
        figures += [f"{row['ungraded']} ungraded"] if row.get("ungraded") else []
        figures += [f"{row['failed_agents']} agents failed"] if row.get("failed_agents") else []
        figures += [f"success by {row['success']!r}"] if row.get("success") else []
        self._progress.say(f"Step {step.number}: {', '.join(figures)}")

    def _warn(self, metrics: Row) -> None:
        step = metrics["step"]
        if metrics["grad_norm"] is None:
            logger.warning("Step %d made no update: its gradient was not finite.", step)
        if late := metrics["grading_timeouts"]:
            what = "answers passed Data.grading_seconds, and scored 0"
            if self._own_rewards:
                what = "rollouts' rewards passed Data.reward_seconds or Data.turn_seconds"
            logger.warning("Step %d: %d %s.", step, late, what)
        if metrics["cut_off"] >= CUT_OFF_WARNING:
            self._warn_once(
                "Sampling.max_new_tokens cut off %.0f%% of step %d's rollouts, which makes their "
                "questions look harder than they are. See cut_off in metrics.jsonl.",
                *(100 * metrics["cut_off"], step),
            )
        waited = metrics["grading_seconds"]
        if self._own_rewards and waited > max(WAITING_WARNING, metrics["seconds"] / 4):
            self._warn_once(
                "Step %d waited %.1f s for its rewards. If they are safe to run in threads, set "
                "Data.reward_workers to how many may run at once. Data.reward_lag lets an "
                "adaptive allocator go on without them.",
                *(step, waited),
            )

    def _warn_once(self, message: str, *values: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, *values)


def _diagnostic_figures(metrics: Row) -> list[str]:
    rewards = {name: x for name, x in metrics.items() if name.startswith("rewards/")}
    return [
        *(f"{name} {x:.2f}" for name, x in rewards.items() if len(rewards) > 1 and x is not None),
        *(form.format(metrics[x]) for x, form in _SHOWN.items() if metrics.get(x) is not None),
        *(form.format(metrics[x]) for x, form in _SHOWN_UNLESS_ZERO.items() if metrics.get(x)),
    ]
