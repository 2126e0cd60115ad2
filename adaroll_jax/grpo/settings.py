"""What the update optimises, and how."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from adaroll_jax.checks import InputError, Settings, check_reference, find_named, first_line
from adaroll_jax.grpo.advantage import ADVANTAGES, advantages
from adaroll_jax.grpo.objective import OBJECTIVES, WEIGHTINGS, Rule


@dataclass(frozen=True, kw_only=True)
class Objective(Settings):
    name: str = "grpo"  # this and the advantage may be "module:function"
    advantage: str = "auto"  # becomes "centered" for dr_grpo, and "grpo" for the rest
    weighting: str = "question"  # what weighs the same when groups are unequal
    kl: float = 0.0  # the weight of the KL divergence from the model at step 0
    overlong_tokens: int = 0  # DAPO's penalty falls to −1 over this many tokens before the limit
    skip_below: float = 0.0  # a smaller advantage is raised to this or skipped, keeping its mean

    def __post_init__(self) -> None:
        if self.advantage == "auto":
            object.__setattr__(self, "advantage", "centered" if self.name == "dr_grpo" else "grpo")
        super().__post_init__()

    def check(self) -> None:
        check_reference("Objective.name", self.name, OBJECTIVES)
        check_reference("Objective.advantage", self.advantage, ADVANTAGES)
        self.require_one_of("weighting", WEIGHTINGS)
        self.require_at_least(0, "kl", "overlong_tokens", "skip_below")
        if self.advantage == "multi_scale":
            self.require("overlong_tokens", not self.overlong_tokens, "0: multi_scale needs 0 or 1")

    @property
    def skips_rollouts(self) -> bool:
        """Whether a rollout with no advantage has no gradient. An entropy bonus would give one."""
        return not self.kl and self.name in OBJECTIVES

    def rule(self) -> Rule:
        """A user's plain function is a surrogate, averaged as GRPO's is."""
        found = find_named("Objective.name", self.name, OBJECTIVES)
        return found if isinstance(found, Rule) else Rule(found)

    def check_functions(self) -> None:
        """Traces a user's functions, so that a mistake shows before any sampling."""
        rewards, tokens = jnp.zeros(3), jnp.zeros((3, 2))

        def advantage() -> jax.Array:
            return advantages(rewards, jnp.zeros(3, int), 1, self.advantage)

        def losses() -> jax.Array:
            rule, mask = self.rule(), tokens == 0
            return rule.average(mask, rewards) * rule.token_losses(tokens, tokens, rewards, mask)

        for name, trial, form in (
            ("advantage", advantage, "(rewards [N], groups) that gives [N]"),
            ("name", losses, "(log_ratio [N, T], advantage [N], mask [N, T]) that gives [N, T]"),
        ):
            try:
                jax.eval_shape(trial)
            except Exception as error:  # it is the user's code
                raise InputError(
                    f"Objective.{name} {getattr(self, name)!r} must be a JAX function of {form}: "
                    f"{first_line(error)}"
                ) from error


@dataclass(frozen=True, kw_only=True)
class Optimizer(Settings):
    learning_rate: float = 1e-6
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    micro_batch: int = 8  # rows in one backward pass; changes memory, not the gradient
    updates: int = 1  # on each batch, each over all of it

    def check(self) -> None:
        self.require_at_least(0, "learning_rate", "warmup_steps", "weight_decay")
        self.require("max_grad_norm", self.max_grad_norm > 0, "above 0")
        self.require_at_least(1, "micro_batch", "updates")

    def transformation(self) -> optax.GradientTransformation:
        """Clipped AdamW. The rate does not depend on `Run.steps`, so a run can be extended."""
        first_rate = self.learning_rate / (self.warmup_steps + 1)
        rate = optax.linear_schedule(first_rate, self.learning_rate, max(self.warmup_steps, 1))

        def clip(gradient: optax.Updates, _: object) -> optax.Updates:
            # One factor: optax's own clipping makes XLA keep a second copy of the gradient.
            factor = self.max_grad_norm / jnp.maximum(optax.tree.norm(gradient), self.max_grad_norm)
            return optax.tree.scale(factor, gradient)

        return optax.chain(
            optax.stateless(clip),
            optax.adamw(rate, weight_decay=self.weight_decay),
        )
