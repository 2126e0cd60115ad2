"""The default: a belief about each question is the baseline, and says how long it stays open.

All of a step's groups are sized before it is sampled, so no rollout waits for a reward.
"""

import numpy as np

from adaroll_solver import Allocator, Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation import likeness
from adaroll_solver.allocation.beliefs import Beliefs
from adaroll_solver.allocation.protocol import OPENED, State
from adaroll_solver.allocation.recent import Recent
from adaroll_solver.allocation.sizing import GENERATED_TOKEN_COST
from adaroll_solver.allocation.skipping import training_chances, unless_expected
from adaroll_solver.allocation.uniform import Uniform
from adaroll_solver.bamdp.visits import Costs, group_sizes
from adaroll_solver.errors import InputError
from adaroll_solver.priors import as_rows

# Where right replies are all alike, a question still needs a few rollouts to find one. So a prompt
# that is far longer than its replies still gets a group.
MOST_SATURATION = 32.0
GRADED = "the reward is graded, and not just pass or fail"


class Auto(Allocator):
    """Opens questions in plain GRPO's order, and keeps each open while it is worth its tokens.

    The first step has B groups of G, from which the prior and the noise are first measured.
    """

    gives_baselines = True
    gives_chances = True
    counts_opened = True

    def __init__(self, *, batch_size: int, group_size: int) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        if self.budget < 2:
            raise InputError('"auto" needs 2 rollouts a step or more, to have any to compare')
        self._plain_grpo = Uniform(batch_size=batch_size, group_size=group_size, reason=GRADED)

    def init(self, questions: TrainingSet) -> State:
        return {
            **vars(Beliefs.for_run(questions.size, self.budget)),
            **vars(Recent.empty()),
            OPENED: np.array([questions.asked], np.int64),  # how many of the shuffled order
            # The latest step's groups, and their visits' rollouts so far, or 0 for no visit.
            "open": np.zeros(self.budget, np.int64),
            "spent": np.zeros(self.budget, np.int64),
            "likeness": np.zeros(2),  # the sums of what has been measured
            "is_graded": np.zeros(1, bool),  # whether the reward has shown no notion of success
        }

    def in_charge(self, state: State) -> Allocator:
        return self._plain_grpo if state["is_graded"][0] else self

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        """Open questions go first, and new ones fill the rest of the budget."""
        is_open, opened = (state["spent"] > 0) & ~state["is_graded"], int(state[OPENED][0])
        new = questions.in_order(opened, self.budget)
        asked = np.append(state["open"][is_open], new)
        spent = np.pad(state["spent"][is_open], (0, len(new)))
        if state["is_graded"][0] or _is_first(state):
            sizes = _within(np.full(len(asked), self.group_size), self.budget)
        else:
            sizes = _within(self.sizes(state, questions, tally.step, asked, spent), self.budget)
            left = questions.size - opened % questions.size
            sizes = _within_epoch(sizes, spent == 0, left)

        taken = np.flatnonzero(sizes)
        tally.open(asked[taken], sizes[taken])
        spare = (0, self.budget - len(taken))
        return state | {
            OPENED: state[OPENED] + np.count_nonzero(spent[taken] == 0),
            "open": np.pad(asked[taken], spare),
            "spent": np.pad((spent + sizes)[taken], spare),
        }

    def sizes(
        self, state: State, questions: TrainingSet, step: int, asked: np.ndarray, spent: np.ndarray
    ) -> np.ndarray:
        """The group that each of the questions `asked` is worth, after `spent` in this visit."""
        beliefs, alike = Beliefs.of(state), _likeness(state, questions)
        attempts, successes, _ = beliefs.faded(asked, step)
        counts = np.array([successes, attempts - successes])
        # A right reply's gradient is (1 − p)·d plus noise, so at p = ½ this is |d|² / |noise|².
        saturation = 4 * alike / max(1 - alike, 4 / MOST_SATURATION)
        prompt = np.broadcast_to(questions.prompt_tokens, questions.size)[asked].mean()
        rollout = GENERATED_TOKEN_COST * _rollout_tokens(state, questions)
        return group_sizes(beliefs.prior, counts, spent, saturation, Costs(prompt, rollout))

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        is_first = _is_first(state)
        if state["is_graded"][0] or (is_first and outcomes.is_graded):
            state = state | {"is_graded": np.ones(1, bool)}
            return self._plain_grpo.update(state, questions, tally, outcomes)

        usual_tokens = outcomes.tokens.mean() if is_first else _rollout_tokens(state, questions)
        state = state | vars(Recent.of(state).after(outcomes))
        alike = _likeness(state, questions)
        asked, order, merged = _by_question(tally, outcomes)
        baselines, weights = np.zeros((2, len(order)))
        baselines[order], weights[order] = _credit(state, tally.step, asked, merged, 1 - alike)
        chances = training_chances((outcomes.reward - baselines) * weights, outcomes.logprobs)
        beliefs = Beliefs.of(state).observe(tally.step, asked, merged)

        def by_group(values: np.ndarray) -> np.ndarray:
            return np.bincount(outcomes.group_id, values, self.budget)

        sizes = by_group(np.ones(len(order)))
        is_new = (state["spent"] == sizes) & (sizes > 0)
        # New questions are a fair sample. An ungraded rollout has not passed.
        passed = by_group(outcomes.success == 1)[is_new] / sizes[is_new]
        metrics = {
            "accuracy": float(passed.mean()) if len(passed) else None,
            "likeness": alike,
            "prior": as_rows(beliefs.prior).tolist(),
        }
        has_grades = by_group(~np.isnan(outcomes.success)) > 0
        return state | {
            **vars(beliefs),
            "spent": state["spent"] * has_grades,
            "is_graded": np.array([outcomes.is_graded]),
        }, Feedback(baselines, weights, metrics, chances, max(float(usual_tokens), 1))

    def measure(self, state: State, tally: Tally, outcomes: Outcomes, scores: np.ndarray) -> State:
        won = outcomes.success == 1
        new = likeness.measure(scores[won], tally.questions[outcomes.group_id[won]])
        return state | {"likeness": likeness.KEPT * state["likeness"] + new}


def with_current_layout(stored: State, fresh: State) -> State:
    """A stored state, in the layout of `fresh` if it is from when "auto" switched between rules.

    That had no beliefs, so it keeps only its place in the order of the questions.
    """
    if not stored.keys() >= {"seen", "graded", "short", OPENED}:
        return stored
    return {name: stored[name] if name == OPENED else x for name, x in fresh.items()}


def _is_first(state: State) -> bool:
    """Whether no rollout has been graded yet."""
    return Recent.of(state).rollout_tokens is None


def _within(sizes: np.ndarray, budget: int) -> np.ndarray:
    return np.diff(np.minimum(sizes.cumsum(), budget), prepend=0)


def _within_epoch(sizes: np.ndarray, is_new: np.ndarray, left: int) -> np.ndarray:
    """The same total, on no more than the `left` new questions that end the epoch.

    Its last two steps share them, so that neither is spent on a handful.
    """
    wanted = np.count_nonzero(sizes[is_new])  # new questions
    if left >= 2 * wanted:
        return sizes
    most = left if left <= wanted else (left + 1) // 2
    kept = np.where(is_new.cumsum() <= most, sizes, 0)
    dealt = np.resize(np.flatnonzero(kept), sizes.sum() - kept.sum())  # the spare rollouts, in turn
    return kept + np.bincount(dealt, minlength=len(sizes))


def _rollout_tokens(state: State, questions: TrainingSet) -> float:
    return Recent.of(state).rollout_tokens or questions.rollout_tokens


def _likeness(state: State, questions: TrainingSet) -> float:
    return likeness.likeness(state["likeness"], Recent.of(state), _rollout_tokens(state, questions))


def _by_question(tally: Tally, outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, Outcomes]:
    """The distinct questions, an order of the rollouts, and those with a group for each question.

    A small training set can come round more than once in a step.
    """
    asked, question = np.unique(tally.questions[outcomes.group_id], return_inverse=True)
    order = np.argsort(question, kind="stable")
    success, reward, tokens = (
        x[order] for x in (outcomes.success, outcomes.reward, outcomes.tokens)
    )
    if (logprobs := outcomes.logprobs) is not None:  # [N, 1], so that no table of tokens is copied
        logprobs = logprobs.sum(axis=1, dtype=float, keepdims=True)[order]
    return asked, order, Outcomes(question[order], success, reward, tokens, logprobs)


def _credit(
    state: State, step: int, asked: np.ndarray, outcomes: Outcomes, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """The baselines and the weights [N]. `noise` is its share of a right reply's gradient.

    With all noise, the advantage is r − m, where m has seen every outcome, this one included. With
    none, the baseline is a failure's reward, and a failure is charged for its confidence.
    """
    beliefs, recent = Beliefs.of(state), Recent.of(state)
    rewards = outcomes.reward[~np.isnan(outcomes.reward)]
    # As in GRPO, equal rewards teach nothing. In float32, sums that differ by rounding are equal.
    if not len(rewards) or not np.ptp(rewards.astype(np.float32)):
        return outcomes.reward, np.ones(len(outcomes.reward))
    failure, success = recent.mean_rewards
    if not recent.totals[0].all():  # one of the two has not been seen
        failure = success = rewards.mean()
    expected = beliefs.expected(step, asked, outcomes)
    baselines = failure + noise * (expected.reward - failure)
    graded = np.bincount(outcomes.group_id, ~np.isnan(outcomes.success))
    strength = (beliefs.posterior(step, asked)[1] + graded)[outcomes.group_id]
    # On GRPO's scale, where a group that is half right has advantages of ±1, whatever the reward's.
    # The last term is for rewards that lie close together, and far from their baselines.
    misses = np.sqrt(np.nanmean((outcomes.reward - baselines) ** 2))
    scale = max(abs(success - failure) / 2, rewards.std(), misses / 2)
    weights = (1 - noise / np.maximum(strength, 1 + beliefs.strength)) / scale
    surprises = (outcomes.success - noise * expected.success) * weights
    penalties = (1 - noise) * max(success - failure, 0) * _confident_errors(outcomes)
    return unless_expected(outcomes, baselines, surprises) + penalties, weights


def _confident_errors(outcomes: Outcomes) -> np.ndarray:
    """[N]: the probability π of each wrong reply, and 0 for any other.

    To charge that makes the objective p − ½·Σπ² over the wrong replies, so that the model does not
    settle on one of them. Of two answers, the less likely then weighs at most twice as much as the
    other, so a label still wins outright if it has two thirds of the rows. A failure that earns
    more than another is spared, since a charge could reverse the order of their rewards.
    """
    if outcomes.logprobs is None:
        return np.zeros(len(outcomes.success))
    is_wrong = (outcomes.success == 0) & (outcomes.reward == np.nanmin(outcomes.reward))
    return is_wrong * np.nan_to_num(np.exp(outcomes.logprobs.sum(axis=1, dtype=float)))
