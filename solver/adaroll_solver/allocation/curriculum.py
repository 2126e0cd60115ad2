"""The curriculum: beliefs choose the questions, size their groups and give the baselines."""

import numpy as np

from adaroll_solver import Allocator, Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.beliefs import Beliefs
from adaroll_solver.allocation.protocol import State
from adaroll_solver.allocation.sizing import DEFAULT_NOISE_RATIO, LARGEST_VISIT, visit_sizes
from adaroll_solver.arguments import numbers
from adaroll_solver.priors import as_rows

DEFAULT_FOCUS = 1.0
LARGEST_FOCUS = 16
LEAST_RATE = 0.1  # a share of the mean rate, which every question gets on top of its own
SOLVED = 0.8  # the pass rate above which a question counts as solved; below 1 − this, as hopeless
MOST_HALVINGS = 10  # how often a question's rate can halve after visits that gave no grade
LEAST_CHANCE = 1 / 16  # that an advantage is divided by
LENGTH_RATE = 0.2  # how fast the expected length of a rollout follows the steps' means


class CurriculumAllocator(Allocator):
    """Spends N rollouts a step on the questions of the whole training set that teach the most.

    Each question earns credit at the rate E[p(1 − p)]^`focus`, and is visited whenever it has
    earned 1. So each comes round at its own pace, and none starves. All sizes are fixed before
    sampling, which is what lets a rollout's siblings serve in its baseline without bias.
    """

    gives_baselines = True

    def __init__(
        self,
        *,
        batch_size: int,
        group_size: int,
        focus: float = DEFAULT_FOCUS,
        noise_ratio: float = DEFAULT_NOISE_RATIO,
    ) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self.focus = float(numbers("focus", focus, shape=(), at_most=LARGEST_FOCUS))
        self._noise_ratio = float(numbers("noise_ratio", noise_ratio, shape=()))

    def init(self, questions: TrainingSet) -> State:
        return {
            **vars(Beliefs.for_run(questions.size, self.budget)),
            "credit": questions.random(0).random_sample(questions.size),
            "rollout_tokens": np.array([questions.rollout_tokens], float),
            "ungraded": np.zeros(questions.size, np.int8),  # visits in a row that gave no grade
        }

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        spread = _spread(*Beliefs.of(state).posterior(tally.step))
        rate = spread / spread.max()
        rate **= self.focus
        doubtful = np.flatnonzero(state["ungraded"])
        rate[doubtful] *= 0.5 ** state["ungraded"][doubtful]
        rate += LEAST_RATE * rate.mean()

        # No more than N questions can be asked, so only the N that are due first matter.
        wait = 1 - state["credit"]
        wait /= rate
        due = np.argpartition(wait, min(self.budget, len(wait)) - 1)[: self.budget]
        due = due[np.lexsort([due, wait[due]])]
        prompt_tokens = np.broadcast_to(questions.prompt_tokens, questions.size)[due]
        length, largest = state["rollout_tokens"][0], min(LARGEST_VISIT, self.budget)
        sizes = visit_sizes(spread[due], prompt_tokens, length, self._noise_ratio, largest)
        visits, rollouts, elapsed = _first_visits(wait[due], rate[due], sizes, self.budget)

        tally.open(due[visits > 0], rollouts[visits > 0])
        credit = np.multiply(rate, elapsed, out=rate)
        credit += state["credit"]
        # A visit's cost in credit is randomised. If it were exactly 1, the questions that the first
        # pass found hopeless would all come due together, and pull the fitted prior with them.
        jitter = questions.random(tally.step).uniform(-0.5, 0.5, len(due))
        credit[due] -= visits + (visits > 0) * jitter
        return state | {"credit": credit}

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        beliefs = Beliefs.of(state)
        baselines, chances = beliefs.expected(tally.step, tally.questions, outcomes)
        weights = None
        if self.focus <= 1:  # or else the model sharpens on what it half knows, and can collapse
            weights = max(beliefs.mean, LEAST_CHANCE) / np.maximum(chances, LEAST_CHANCE)
        beliefs = beliefs.observe(tally.step, tally.questions, outcomes)
        length, rate = state["rollout_tokens"], max(LENGTH_RATE, 1 / tally.step)
        length = length + rate * (outcomes.tokens.mean() - length)
        metrics = _metrics(beliefs, tally.step, outcomes.reward - baselines)
        unheard = np.bincount(outcomes.group_id, ~np.isnan(outcomes.success)) == 0
        ungraded, asked = state["ungraded"].copy(), tally.questions
        ungraded[asked] = unheard * np.minimum(ungraded[asked] + 1, MOST_HALVINGS)
        changed = vars(beliefs) | {"rollout_tokens": length, "ungraded": ungraded}
        return state | changed, Feedback(baselines, weights, metrics)


def _spread(mean: np.ndarray, strength: np.ndarray) -> np.ndarray:
    """E[p(1 − p)] under Betas of this mean and strength. Overwrites both."""
    mean *= 1 - mean
    mean *= strength
    strength += 1
    mean /= strength
    return mean


def _first_visits(
    wait: np.ndarray, rate: np.ndarray, sizes: np.ndarray, budget: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each question's visits and rollouts until `budget` is spent, and the time that this takes.

    A question is due after `wait`, and again after each 1/`rate`, so in a small training set it
    can be due several times in a step. The last visit is cut short to fit.
    """
    # By time t a question has had at least rate·(t − wait) visits, so this is long enough.
    horizon = (budget + (sizes * rate * wait).sum()) / (sizes * rate).sum()
    counts = np.maximum(np.floor(rate * (horizon - wait)) + 2, 0).astype(np.int64)
    question = np.repeat(np.arange(len(wait)), counts)
    number = np.arange(len(question)) - (counts.cumsum() - counts)[question]
    time = wait[question] + number / rate[question]
    order = np.argsort(time, kind="stable")
    spent = np.minimum(sizes[question[order]].cumsum(), budget)
    made = order[: np.searchsorted(spent, budget) + 1]
    taken = np.diff(spent[: len(made)], prepend=0)
    visits, rollouts = (np.bincount(question[made], x, len(wait)) for x in (None, taken))
    return visits, rollouts.astype(np.int64), max(float(time[made[-1]]), 0)


def _metrics(beliefs: Beliefs, step: int, advantages: np.ndarray) -> dict[str, object]:
    mean, seen = beliefs.posterior(step)[0], beliefs.visited > 0
    solved, hopeless = (np.count_nonzero(seen & x) for x in (mean > SOLVED, mean < 1 - SOLVED))
    asked, errors = np.count_nonzero(seen), advantages[~np.isnan(advantages)]
    return {
        "accuracy": float(mean.mean()) if asked else None,
        "solved": solved / len(seen),
        "hopeless": hopeless / len(seen),
        "in_play": (asked - solved - hopeless) / len(seen),
        "unseen": 1 - asked / len(seen),
        "baseline_error": float((errors**2).mean()) if len(errors) else None,
        "baseline_bias": -float(errors.mean()) if len(errors) else None,
        "prior": as_rows(beliefs.prior).tolist(),
        "half_life": float(np.log(2) / beliefs.fade),
    }
