"""`GRPOTrainer`, with an allocator in charge of which questions get the rollouts."""

import inspect
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl import GRPOTrainer

from adaroll_solver import Tally
from adaroll_solver.allocation.beliefs import Beliefs
from adaroll_solver.errors import InputError, check_name
from adaroll_trl import checkpoint, obstacles, waves
from adaroll_trl.replies import Replies, measure
from adaroll_trl.rewards import StepRewards
from adaroll_trl.strategies import STRATEGIES, AutoStrategy, Row

logger = logging.getLogger(__name__)


class AdaRollTrainer(GRPOTrainer):
    """TRL's `GRPOTrainer`, spending the same number of rollouts where they teach the most.

    It takes all of `GRPOTrainer`'s arguments. Sampling, rewards, the loss and evaluation are TRL's.

    Args:
        strategy: "auto" keeps each question open while it is worth more rollouts, and takes its
            baseline from a belief. "until_solved" asks each question until a rollout is right, or
            it gives up. "curriculum" chooses questions from the whole training set, and takes each
            one's baseline from a belief about its pass rate. "adaroll" asks the questions that TRL
            would, and divides the rollouts among them in waves, as their rewards arrive. By
            default a new run is "auto", and a resumed one keeps its checkpoint's strategy.
        success: the name of the reward function that must reach 1 for a rollout to count as a
            success. It is needed if several have a weight: without it, "auto" is `GRPOTrainer`.
        strategy_kwargs: the strategy's settings. "auto" has none. "until_solved" takes `waves`
            and `give_up_after`. "curriculum" takes `focus`. "adaroll" takes `min_group`,
            `max_group`, `waves`, `utility`, `prior`, `block_size`, `refit_every` and
            `refit_window`.

    Raises:
        ValueError: for a TRL option that the strategy cannot honour. "auto" follows plain GRPO
            instead.
    """

    def __init__(
        self,
        *args: Any,
        strategy: str | None = None,
        success: str | None = None,
        strategy_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        name = "auto" if strategy is None else strategy
        check_name("strategy", name, STRATEGIES)
        self._has_own_strategy, self._settings = strategy is not None, strategy_kwargs or {}
        if strategy is None and "focus" in self._settings:
            raise InputError(
                'focus is a setting of the curriculum, and the default strategy is "auto". '
                'Add strategy="curriculum".'
            )
        given = inspect.signature(GRPOTrainer).bind(*args, **kwargs).arguments
        # TRL would let an environment make up the prompts.
        self._has_rows = given.get("train_dataset") is not None
        if not self._has_rows and name != "auto":
            raise InputError("train_dataset is needed: rollouts are allocated among its rows")
        super().__init__(*args, **kwargs)
        names = self.reward_func_names
        if success is not None:
            check_name("success", success, names)
            if names.count(success) > 1:
                raise InputError(f"success is ambiguous: several rewards are named {success!r}")
        self._success, self._has_explained = success, False
        self._adopt(name)
        self._latest_rewards = np.zeros((0, len(names)))
        self._has_doubted_success = False

    @property
    def pass_rates(self) -> np.ndarray:
        """The believed pass rate of each row of `train_dataset`, under "auto" or the curriculum."""
        strategy = self._strategy
        if isinstance(strategy, AutoStrategy) and strategy.why_plain:
            raise AttributeError(f"Plain GRPO keeps no pass rates, and {strategy.why_plain}")
        if strategy.name not in ("auto", "curriculum"):
            raise AttributeError(
                f'Only "auto" and "curriculum" estimate pass rates, and this is "{strategy.name}"'
            )
        return Beliefs.of(strategy.state).posterior(strategy.steps)[0]

    def _generate_and_score_completions(self, inputs: list[Row]) -> dict[str, Any]:
        if not self.model.training:
            return super()._generate_and_score_completions(inputs)
        strategy, processes = self._strategy, self.accelerator.num_processes
        given, budget = len(inputs) * processes, strategy.allocator.budget
        if given != budget:
            strategy.rule_out(
                f"the data loader gave {given} rows, but generation_batch_size is {budget}, "
                "as happens with accelerator_config's split_batches"
            )
        # A reward that is not named for success may prove to be graded, so the first step is TRL's.
        is_trial = not strategy.steps and self._success is None
        if isinstance(strategy, AutoStrategy) and (strategy.why_plain or is_trial):
            batch = super()._generate_and_score_completions(inputs)
            self._log_figures(strategy.watch(self._rewards(self._latest_rewards)))
            self._explain(strategy.why_plain)
            return batch

        # Every process sees all the rewards, and so makes the same choices.
        step = strategy.plan()
        tally, rows = step.tally, strategy.rows(step, inputs)
        # TRL's collectives need the same number of rollouts in every process.
        wave_size = processes * math.ceil(step.rule.max_in_flight / processes)
        done: list[waves.Wave] = []
        for spent in range(0, budget, wave_size):
            # A question's rollouts are adjacent, as they are in TRL.
            groups = np.sort(step.choose(tally, min(wave_size, budget - spent)))
            done.append(wave := self._roll_out(groups, rows))
            for group, success in zip(groups, self._rewards(wave.rewards).success, strict=True):
                tally.start(group)
                tally.finish(group, success)

        whole = waves.join(done, self._tokenizer.pad_token_id)
        rewards = self._rewards(whole.rewards)
        replies = self._replies(whole.batch, whole.is_own, rewards)
        advantages, metrics = strategy.finish(step, whole.group_id, rewards, replies)
        self._log_step(tally, rewards, advantages, whole.metrics | metrics)
        own = whole.batch["advantages"].new_tensor(advantages[whole.is_own])
        return whole.batch | {"advantages": own}

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """TRL keeps only the advantages, and the allocator needs the rewards."""
        rewards = super()._calculate_rewards(*args, **kwargs)  # [all processes' rows, functions]
        self._latest_rewards = rewards.double().numpy(force=True)
        return rewards

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint which TRL has finished, or pushed to the hub, holds the file.
        if self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            checkpoint.save(self._strategy, Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        super()._load_optimizer_and_scheduler(folder)
        if folder is None:
            return
        if (saved := checkpoint.read(Path(folder))) is None:
            self._strategy.start_afresh()
            return
        if not self._has_own_strategy and saved.strategy != self._strategy.name:
            check_name(f"the strategy of {saved.path}", saved.strategy, STRATEGIES)
            logger.warning("The run goes on with its checkpoint's strategy, %r.", saved.strategy)
            self._adopt(saved.strategy)
        checkpoint.restore(self._strategy, saved)

    def _adopt(self, name: str) -> None:
        weighted = self.reward_weights.numpy(force=True) != 0
        self._success_column = int(np.argmax(weighted))
        if self._success is not None:
            self._success_column = self.reward_func_names.index(self._success)
        knows_success = self._success is not None or weighted.sum() <= 1
        obstacle = obstacles.obstacle(
            self, name, has_rows=self._has_rows, knows_success=knows_success
        )
        self._strategy = STRATEGIES[name](self.args, self.train_dataset, self._settings, obstacle)

    def _own(self, count: int) -> np.ndarray:
        """Marks this process's share of `count` rollouts."""
        share = count // self.accelerator.num_processes
        return np.arange(count) // share == self.accelerator.process_index

    def _replies(self, batch: dict[str, Any], is_own: np.ndarray, rewards: StepRewards) -> Replies:
        if self._strategy.reads_replies:
            return measure(self, batch, is_own, rewards.success == 1)
        # Lengths then only price a prompt that a group shares, and TRL shares none.
        return Replies(np.ones(len(is_own)), None)

    def _roll_out(self, groups: np.ndarray, rows: list[Row]) -> waves.Wave:
        """Has TRL sample and grade a rollout for each entry of `groups`, across the processes."""
        is_own = self._own(len(groups))
        own_rows = [dict(rows[group]) for group in groups[is_own]]  # TRL writes into its rows
        group_size, logged = self.args.num_generations, self._metrics["train"]
        # TRL reshapes rewards by num_generations, and sends a vLLM server only every
        # num_generations-th prompt. At 1, both are right for rows in any order.
        self.num_generations = self.args.num_generations = 1
        self._metrics["train"] = metrics = defaultdict[str, list[float]](list)
        try:
            batch = super()._generate_and_score_completions(own_rows)
        finally:
            self.num_generations = self.args.num_generations = group_size
            self._metrics["train"] = logged
        if self.rollout_func is not None:
            _check_each_prompt_was_used(own_rows, batch["prompt_ids"])
        figures = {name: values[-1] for name, values in metrics.items()}
        del figures["frac_reward_zero_std"]  # always 1 in groups of one
        return waves.Wave(groups, self._latest_rewards, is_own, batch, figures)

    def _rewards(self, by_function: np.ndarray) -> StepRewards:
        weights = self.reward_weights.numpy(force=True)
        return StepRewards(by_function, weights, self._success_column, self._success is not None)

    def _log_step(
        self, tally: Tally, rewards: StepRewards, advantages: np.ndarray, metrics: dict[str, float]
    ) -> None:
        metrics = metrics | rewards.metrics(self.reward_func_names)
        metrics["adaroll/questions"] = int(np.count_nonzero(tally.sizes))
        metrics["adaroll/largest_group"] = int(tally.sizes.max())
        self._metrics["train"].pop("num_tokens", None)  # a running total, which TRL never averages
        self._log_figures(metrics)
        # The table of completions holds one step, so these push out the groups of one's zeros.
        self._logs["advantages"].extend(advantages.tolist())
        if not self._has_doubted_success and rewards.success_tells_nothing():
            self._has_doubted_success = True
            logger.warning(
                "The reward %r varies, but its values in this step are all on one side of 1. "
                "Rollouts are allocated by whether it reaches 1. Pass success= to name "
                "another reward function.",
                self.reward_func_names[self._success_column],
            )

    def _log_figures(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._metrics["train"][name].append(value)

    def _explain(self, cause: str) -> None:
        if cause and not self._has_explained and self.accelerator.is_main_process:
            self._has_explained = True
            # A warning, since Python shows nothing less by default.
            logger.warning('strategy="auto" follows plain GRPO, because %s.', cause)


def _check_each_prompt_was_used(rows: list[Row], prompt_ids: torch.Tensor) -> None:
    """A `rollout_func` with a group size of its own answers one prompt in place of others."""
    repeated = (prompt_ids[1:] == prompt_ids[:-1]).all(dim=1).tolist()
    for (row, following), same in zip(itertools.pairwise(rows), repeated, strict=True):
        if same and row.get("prompt") != following.get("prompt"):
            raise InputError(
                "rollout_func gave the same prompt_ids for two different prompts. It must return "
                "one completion for each prompt, and not assume that prompts come in equal groups."
            )
