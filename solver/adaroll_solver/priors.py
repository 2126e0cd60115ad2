"""Beliefs about pass rates, and the forms in which a caller may give them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from adaroll_solver.arguments import numbers
from adaroll_solver.errors import InputError


@dataclass(frozen=True)
class Beta:
    """A Beta distribution, as a prior over the pass rates of questions.

    Its mean is alpha / (alpha + beta). With both below 1, most questions are very easy or very
    hard.

    Attributes:
        alpha: the prior's pseudo-count of successes, above 0.
        beta: the prior's pseudo-count of failures, above 0.
    """

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        for name in ("alpha", "beta"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise InputError(f"a prior's {name} must be a finite number above 0, not {value!r}")
            object.__setattr__(self, name, float(value))
        if math.isinf(self.alpha + self.beta):
            raise InputError(
                f"a prior's alpha + beta must be finite, not {self.alpha} + {self.beta}"
            )

    def __str__(self) -> str:
        return f"Beta({self.alpha:.4g}, {self.beta:.4g})"

    def success_chance(self, successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
        """The chance that the next rollout succeeds: (α + s) / (α + β + s + f)."""
        return (self.alpha + successes) / (self.alpha + self.beta + successes + failures)

    def draw(self, rng: np.random.Generator, successes: ArrayLike, failures: ArrayLike) -> Any:
        """Draws a pass rate from the posterior of each pair of counts."""
        return rng.beta(np.add(self.alpha, successes), np.add(self.beta, failures))

    def log_evidence(self, successes: ArrayLike, failures: ArrayLike) -> np.ndarray:
        """The log-probability of one sequence with these counts: B(α + s, β + f) / B(α, β)."""
        seen = special.betaln(np.add(self.alpha, successes), np.add(self.beta, failures))
        return seen - special.betaln(self.alpha, self.beta)


@dataclass(frozen=True)
class Mixture:
    """A mixture of Betas, as a prior for questions that come in kinds, such as easy and hard.

    Attributes:
        weights: the probability of each component. They are scaled to sum to 1.
        betas: the components.
    """

    weights: Sequence[float]
    betas: Sequence[Beta]

    def __post_init__(self) -> None:
        try:
            betas = tuple(part if isinstance(part, Beta) else Beta(*part) for part in self.betas)
        except TypeError:
            raise InputError(
                f"a mixture's betas must be a list of Beta(alpha, beta), not {self.betas!r}"
            ) from None
        weights = numbers("a mixture's weights", self.weights, shape=(len(betas),))
        if not weights.any():
            raise InputError(f"a mixture's weights must hold one above 0, not {self.weights!r}")
        if not math.isclose(weights.sum(), 1):  # or else a stored mixture would change on loading
            weights /= weights.sum()
        object.__setattr__(self, "weights", tuple(weights.tolist()))
        object.__setattr__(self, "betas", betas)

    def __str__(self) -> str:
        return " + ".join(f"{w:.3g} {b}" for w, b in zip(self.weights, self.betas, strict=True))

    def success_chance(self, successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
        """The chance that the next rollout succeeds: the components' posterior-weighted mean."""
        chances = [part.success_chance(successes, failures) for part in self.betas]
        return (self._posterior(successes, failures) * chances).sum(axis=0)

    def draw(self, rng: np.random.Generator, successes: ArrayLike, failures: ArrayLike) -> Any:
        """Draws a pass rate from the posterior of each pair of counts."""
        edges = self._posterior(successes, failures).cumsum(axis=0)[:-1]
        part = (rng.random(edges.shape[1:]) >= edges).sum(axis=0)
        alpha, beta = np.array([(b.alpha, b.beta) for b in self.betas]).T
        return rng.beta(alpha[part] + successes, beta[part] + failures)

    def _posterior(self, successes: ArrayLike, failures: ArrayLike) -> np.ndarray:
        """[components, ...]: the chance that each gave these outcomes."""
        with np.errstate(divide="ignore"):
            joint = [
                np.log(weight) + part.log_evidence(successes, failures)
                for weight, part in zip(self.weights, self.betas, strict=True)
            ]
        return special.softmax(np.array(joint), axis=0)


Prior = Beta | Mixture


def as_rows(prior: Prior) -> np.ndarray:
    """[components, 3]: each one's weight, alpha and beta. How a prior is stored."""
    if isinstance(prior, Beta):
        return np.array([[1.0, prior.alpha, prior.beta]])
    return np.column_stack([prior.weights, [(part.alpha, part.beta) for part in prior.betas]])


def from_rows(rows: np.ndarray) -> Prior:
    betas = [Beta(alpha, beta) for _, alpha, beta in rows]
    return betas[0] if len(betas) == 1 else Mixture(rows[:, 0].tolist(), betas)


SharedPrior = Prior | tuple[float, float]
AnyPrior = SharedPrior | Sequence[SharedPrior] | np.ndarray


class QuestionPriors(tuple[Prior, ...]):
    """The priors of a batch whose questions do not all share one. Index it by question."""

    def __str__(self) -> str:
        return f"one for each question ({len(self.questions_by_prior)} distinct)"

    @cached_property
    def questions_by_prior(self) -> dict[Prior, list[int]]:
        """Each distinct prior's questions, in order of first appearance."""
        questions: dict[Prior, list[int]] = {}
        for question, prior in enumerate(self):
            questions.setdefault(prior, []).append(question)
        return questions

    def draw(self, rng: np.random.Generator, successes: np.ndarray, failures: np.ndarray) -> Any:
        """Draws pass rates [..., B] from each question's posterior."""
        rates = np.empty(successes.shape)
        for prior, at in self.questions_by_prior.items():
            rates[..., at] = prior.draw(rng, successes[..., at], failures[..., at])
        return rates


def read_prior(given: AnyPrior, batch_size: int) -> Prior | QuestionPriors:
    """Takes a `Beta`, a `Mixture` or (alpha, beta), or a list with one of these a question."""
    if shared := _single(given):
        return shared
    listed: Any = given
    priors = [_single(x) for x in listed] if np.iterable(listed) else []
    if not priors or not all(priors):
        raise InputError(
            "prior must be a Beta(alpha, beta), a pair (alpha, beta) or a Mixture, or a list with "
            f"one of these for each question, not {given!r:.100}"
        )
    if len(priors) != batch_size:
        raise InputError(f"prior lists {len(priors)} priors, but batch_size is {batch_size}")
    each = QuestionPriors(filter(None, priors))
    return each if len(each.questions_by_prior) > 1 else each[0]


def shared_prior(given: SharedPrior | QuestionPriors) -> Prior:
    """For what needs all questions to have the same prior."""
    if shared := _single(given):
        return shared
    raise InputError(
        "prior must be one Beta, pair (alpha, beta) or Mixture for all questions, "
        f"not {given!s:.100}"
    )


def _single(given: Any) -> Prior | None:
    if isinstance(given, Prior):
        return given
    parts = given.tolist() if hasattr(given, "tolist") else given
    is_pair = isinstance(parts, list | tuple) and len(parts) == 2
    return Beta(*parts) if is_pair and all(isinstance(x, Real) for x in parts) else None
