"""What the trainer asks of a strategy, and the curriculum and AdaRoll fitted to TRL."""

import abc
import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig

from adaroll_solver import Allocator, Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.adaroll import AdaRoll
from adaroll_solver.allocation.curriculum import CurriculumAllocator, beliefs_of
from adaroll_solver.allocation.protocol import State
from adaroll_solver.errors import InputError, check_name
from adaroll_trl.replies import Replies
from adaroll_trl.scores import Scores

logger = logging.getLogger(__name__)

Row = dict[str, Any]
FINGERPRINTED_ROWS = 256


class Strategy(abc.ABC):
    """An allocator and its state. A step calls `plan`, `choose` for each wave, and `finish`."""

    name: ClassVar[str]
    allocator_class: ClassVar[type[Allocator]]
    settings: ClassVar[tuple[str, ...]]  # the allocator's arguments that `strategy_kwargs` may hold

    def __init__(
        self, args: GRPOConfig, num_questions: int, given: Mapping[str, Any], tokens: float = 1.0
    ) -> None:
        for setting in given:
            check_name(f"a key of strategy_kwargs for {self.name!r}", setting, self.settings)
        self.allocator = self.allocator_class(
            batch_size=args.generation_batch_size // args.num_generations,
            group_size=args.num_generations,
            **given,
        )
        self._questions = TrainingSet(num_questions, args.seed, rollout_tokens=tokens)
        self.start_afresh()
        self._planned = self.state  # a step that fails leaves `state` as it was
        self.wave_size = self.allocator.max_in_flight
        self.fingerprint = ""  # of the questions that the state describes
        self.explanation = ""  # the last step's rule and its reason, if the strategy chooses one

    @property
    def reads_replies(self) -> bool:
        """Whether `finish` needs the real lengths and log-probabilities."""
        return False

    def rule_out(self, cause: str) -> None:
        """Meets something that needs TRL's own groups."""
        raise InputError(f"strategy={self.name!r} cannot be used, because {cause}.")

    def start_afresh(self) -> None:
        self.state: State = self.allocator.init(self._questions)
        self.steps = 0

    @abc.abstractmethod
    def plan(self, batch: list[Row]) -> tuple[Tally, list[Row]]:
        """The step's groups and the row of each, given this process's part of TRL's own batch."""

    def choose(self, tally: Tally, count: int) -> np.ndarray:
        """The groups of the next wave. A question's rollouts are adjacent, as they are in TRL."""
        return np.sort(self.allocator.choose(self._planned, self._questions, tally, count))

    @abc.abstractmethod
    def finish(
        self, tally: Tally, group_id: np.ndarray, scores: Scores, replies: Replies
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Learns from the step. Returns each rollout's advantage [N], and figures for the log."""

    def pass_rates(self) -> np.ndarray:
        raise AttributeError(
            f'Only strategy="curriculum" estimates pass rates, and this is "{self.name}"'
        )

    def _plan(self, state: State) -> Tally:
        tally = Tally(self._questions.size, self.steps + 1)
        self._planned = self.allocator.plan(state, self._questions, tally)
        return tally

    def _update(
        self, tally: Tally, group_id: np.ndarray, scores: Scores, replies: Replies
    ) -> Feedback:
        """The feedback's arrays are ordered by group."""
        order = np.argsort(group_id, kind="stable")
        columns = (group_id, scores.success, scores.reward, replies.tokens)
        logprobs = None if replies.logprobs is None else replies.logprobs[order]
        outcomes = Outcomes._make([*(x[order] for x in columns), logprobs])
        self.state, feedback = self.allocator.update(
            self._planned, self._questions, tally, outcomes
        )
        self.steps = tally.step
        return feedback


class CurriculumStrategy(Strategy):
    """Replaces TRL's batch with rows of its own choice. The advantage is reward − belief."""

    name, allocator_class, settings = "curriculum", CurriculumAllocator, ("focus",)
    allocator: CurriculumAllocator

    def __init__(self, args: GRPOConfig, dataset: Any, given: Mapping[str, Any]) -> None:
        if not isinstance(dataset, Dataset):
            raise InputError(
                "The curriculum chooses rows by their index, so train_dataset must be a Dataset "
                'and not an IterableDataset. strategy="adaroll" takes either.'
            )
        for option, value in (
            ("multi_objective_aggregation", "normalize_then_sum"),
            ("scale_rewards", "batch"),
        ):
            if getattr(args, option) == value:
                raise InputError(
                    f"The curriculum cannot honour {option}={value!r}. Its advantage is the reward "
                    "minus a baseline from earlier steps, which need not be small when the step's "
                    'standard deviation is. Leave that option out, or use strategy="adaroll".'
                )
        if args.scale_rewards == "group":  # TRL's default, and so it cannot be refused
            logger.warning(
                "The curriculum's groups are mostly single rollouts, so advantages are not divided "
                'by a standard deviation. Set scale_rewards="none" to say that you expect this.'
            )
        if not args.shuffle_dataset:
            logger.warning("The curriculum chooses its own order, despite shuffle_dataset=False.")
        super().__init__(args, len(dataset), given)
        self._dataset, self.fingerprint = dataset, fingerprint_of(dataset)
        self._has_own_focus = "focus" in given

    def inherit_focus(self, focus: float) -> None:
        if not self._has_own_focus:
            self.allocator.focus = focus

    def plan(self, batch: list[Row]) -> tuple[Tally, list[Row]]:
        tally = self._plan(self.state)
        return tally, rows_at(self._dataset, tally.questions, batch[0])

    def finish(
        self, tally: Tally, group_id: np.ndarray, scores: Scores, replies: Replies
    ) -> tuple[np.ndarray, dict[str, float]]:
        feedback = self._update(tally, group_id, scores, replies)
        baselines = np.asarray(feedback.baselines)  # one wave is already ordered by group
        return np.nan_to_num(scores.reward - baselines), figures_of(feedback.metrics)

    def pass_rates(self) -> np.ndarray:
        return beliefs_of(self.state).posterior(self.steps)[0]


class AdaRollStrategy(Strategy):
    """Keeps TRL's questions and its formula for the advantage, and changes the groups' sizes."""

    name, allocator_class = "adaroll", AdaRoll
    settings = (
        *("min_group", "max_group", "waves", "utility", "prior", "block_size"),
        *("refit_every", "refit_window"),
    )

    def __init__(self, args: GRPOConfig, dataset: Any, given: Mapping[str, Any]) -> None:
        if args.scale_rewards not in ("group", "batch", "none"):
            raise InputError(f"scale_rewards cannot be {args.scale_rewards!r}")
        if given.get("min_group", 2) < 1:
            raise InputError("min_group must be 1 or more, so that each of TRL's rows is asked")
        # No question is remembered, so each is known only by its place in TRL's batch.
        super().__init__(args, args.generation_batch_size // args.num_generations, given)
        self._scale, self._aggregation = args.scale_rewards, args.multi_objective_aggregation
        assert isinstance(self.allocator, AdaRoll)
        if self.allocator.policy.method == "uniform" and self.allocator.policy.exact:
            self.wave_size = self.allocator.budget  # no reward could change a choice

    def plan(self, batch: list[Row]) -> tuple[Tally, list[Row]]:
        self._planned, group_size = self.state, self.allocator.group_size
        tally = Tally(self._questions.size, self.steps + 1)
        tally.open(np.arange(self._questions.size), group_size)
        return tally, gather_object(batch)[::group_size]

    def finish(
        self, tally: Tally, group_id: np.ndarray, scores: Scores, replies: Replies
    ) -> tuple[np.ndarray, dict[str, float]]:
        self._update(tally, group_id, scores, replies)
        advantages = scores.group_advantages(group_id, self._scale, self._aggregation)
        # Each question counts the same, as in GRPO. A positive factor on an advantage is a factor
        # on its rollout's term in each of TRL's losses.
        weights = self.allocator.group_size / tally.sizes[group_id]
        return advantages * weights, {"frac_reward_zero_std": scores.share_without_spread(group_id)}


def rows_at(dataset: Dataset, places: np.ndarray, like: Row) -> list[Row]:
    """With the columns of `like`, which are those that remove_unused_columns has left."""
    columns = dataset[places.tolist()]
    return [{name: columns[name][i] for name in like} for i in range(len(places))]


def figures_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    """An allocator's metrics that TRL can log."""
    return {f"adaroll/{name}": x for name, x in metrics.items() if isinstance(x, int | float)}


def fingerprint_of(dataset: Dataset) -> str:
    """Of the size, and of evenly spaced prompts. Reading every row could mean decoding images."""
    places = np.unique(np.linspace(0, len(dataset) - 1, FINGERPRINTED_ROWS).astype(int))
    prompts = dataset[places.tolist()].get("prompt")
    text = json.dumps([len(dataset), prompts], default=lambda x: type(x).__name__)
    return hashlib.sha256(text.encode()).hexdigest()
