"""What the update optimises, and how."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from adaroll_jax.base.references import check_reference, find_named
from adaroll_jax.base.settings import Name, Settings, Share
from adaroll_jax.grpo.objective import CROSS_ENTROPY, OBJECTIVES, Rule
from adaroll_solver.advantage import ADVANTAGES, Advantage

RATE, LORA_RATE = 1e-6, 1e-5
Decay = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class Objective(Settings):
    """The loss: its form, its advantage, its clip range and its penalties."""

    name: str = "grpo"  # this and the advantage may be "module:function"
    advantage: str = "auto"  # which is "centered" for dr_grpo, and "grpo" for the rest
    weighting: str = "question"  # what weighs the same when groups are unequal
    clip_low: Share | None = None  # the ratio is clipped at 1 − this; None: the objective's own
    clip_high: NonNegativeFloat | None = None  # and at 1 + this
    kl: NonNegativeFloat = 0.0  # the weight of the KL divergence from the model at step 0
    entropy_coef: NonNegativeFloat = 0.0  # the weight of a bonus for the tokens' mean entropy
    # DAPO's penalty falls to −1 over this many tokens before the limit.
    overlong_tokens: NonNegativeInt = 0
    mask_cut_off: bool = False  # a rollout that a limit cut off only serves its group's baseline
    # An advantage below this share of the step's largest is raised to it or skipped, at one mean.
    skip_below: NonNegativeFloat = 0.0

    @property
    def advantage_name(self) -> str:
        if self.advantage != "auto":
            return self.advantage
        return "centered" if self.name == "dr_grpo" else "grpo"

    def check(self) -> None:
        check_reference("Objective.name", self.name, OBJECTIVES)
        check_reference("Objective.advantage", self.advantage_name, ADVANTAGES)
        self.require_one_of("weighting", ["question", "rollout"])
        if self.advantage == "multi_scale":
            self.require("overlong_tokens", not self.overlong_tokens, "0: multi_scale needs 0 or 1")
        unclipped = f"None, since {self.name!r} has no such clip"
        if self.name not in OBJECTIVES:
            self.require("clip_high", self.clip_high is None, unclipped)
        if self.name not in OBJECTIVES or self.name in ("tic_grpo", "cispo"):
            self.require("clip_low", self.clip_low is None, unclipped)

    @property
    def skips_rollouts(self) -> bool:
        """Whether a rollout with no advantage has no gradient."""
        return not (self.kl or self.entropy_coef) and self.name in OBJECTIVES

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy_coef) or self.rule().takes_entropy

    def formula(self) -> Advantage:
        return find_named("Objective.advantage", self.advantage_name, ADVANTAGES)

    def rule(self) -> Rule:
        """A user's plain function is a surrogate, averaged as GRPO's is."""
        found = find_named("Objective.name", self.name, OBJECTIVES)
        rule = found if isinstance(found, Rule) else Rule(found)
        ends = {"below": self.clip_low, "above": self.clip_high}
        clip = {end: x for end, x in ends.items() if x is not None}
        return rule._replace(surrogate=partial(rule.surrogate, **clip)) if clip else rule


class Supervised(Objective):
    """That of fine-tuning."""

    def rule(self) -> Rule:
        return CROSS_ENTROPY


@dataclass(frozen=True, kw_only=True)
class Teacher(Settings):
    """The model that the student is moved towards, at each token of its own replies."""

    source: Name | None = None  # a hub name, or the folder of a model, an adapter or a run
    weight: PositiveFloat = 1.0  # of the mean reverse KL in the loss


@dataclass(frozen=True, kw_only=True)
class Optimizer(Settings):
    """The optimiser, its learning rate over time, and how a batch is divided into updates."""

    name: str = "adamw"  # or "module:name" of an Optax optimiser, or of a function that makes one
    learning_rate: NonNegativeFloat | None = None  # None: RATE, or LORA_RATE for adapters
    warmup_steps: NonNegativeInt = 0  # counted in updates
    schedule: str = "constant"  # after the warm-up
    decay_steps: PositiveInt | None = None  # the step at which the decay ends; None: Run.steps
    final_rate_ratio: Share = 0.0  # the share of the learning rate that is left by then
    beta1: Decay | None = None  # for these three, None is the optimiser's own
    beta2: Decay | None = None
    epsilon: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    # Rows in one backward pass; changes memory, not the gradient. None: what suits the devices.
    micro_batch: PositiveInt | None = None
    minibatches: PositiveInt = 1  # parts of a batch, each of whole groups and with its own update
    updates: PositiveInt = 1  # epochs: the times that each rollout is learnt from

    def check(self) -> None:
        check_reference("Optimizer.name", self.name, ["adamw"])
        self.require_one_of("schedule", ["constant", "linear", "cosine"])

    def options(self) -> dict[str, float]:
        """Those that are set, under Optax's names."""
        given = {"b1": self.beta1, "b2": self.beta2, "eps": self.epsilon}
        return {k: x for k, x in given.items() if x is not None} | {
            "weight_decay": self.weight_decay
        }
