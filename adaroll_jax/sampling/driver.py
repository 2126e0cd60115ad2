"""Takes each rollout from its first job to its last reply. A plain task's has only one of each.

A reply's tools start at once, and other rollouts decode meanwhile. Its answer is collected at a
point that depends only on how many episodes are waiting, so a run never depends on timing. One
process works out each group's answers, and tells the others.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax

from adaroll_jax.base import hosts
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.data.rollout import Rollout, TokenSequence
from adaroll_jax.episodes.harness import UNFINISHED, Answer, Episode
from adaroll_jax.model.chat import Turn
from adaroll_jax.sampling.completions import Sample, decoded
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Engine, Job
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.stop_strings import StopStrings
from adaroll_jax.tasks.task import Task


@dataclass(eq=False)
class _Active:
    """A rollout that has not ended."""

    rollout: Rollout
    episode: Episode | None
    system: str  # the episode's system message
    replies: int = 0
    answer: Callable[[], Answer] | None = None  # on the process that works it out

    @property
    def key(self) -> tuple[int, int]:
        return self.rollout.group, self.rollout.number


@dataclass
class Driver:
    """The rollouts of one batch. Its length is the number that have started and not ended."""

    engine: Engine
    settings: Sampling
    distribution: TokenDistribution
    stops: StopStrings
    most_tokens: int  # of a rollout, after its prompt
    task: Task
    seed: tuple[int, int, int]  # the start of each job's
    timed: Stopwatch

    def __post_init__(self) -> None:
        self._active: set[_Active] = set()
        self._jobs: list[Job] = []  # to submit
        self._replying: dict[tuple[int, ...], tuple[Job, _Active]] = {}  # by the job's seed
        self._waiting: list[_Active] = []  # for their tools or their environment

    def __len__(self) -> int:
        return len(self._active)

    def start(self, index: int, group: int, number: int) -> None:
        """A rollout of the task's question `index`."""
        question, episode, system = self.task.questions[index], None, ""
        rollout = Rollout(question, [TokenSequence(self.task.prompts[index])], group, number)
        rollout.in_thinking = question.opens_thinking
        if harness := self.task.harness:
            episode = Episode(harness, self.task.renderer.dialogue(question).call_format, question)
            rollout.environment, system = episode.own, self.task.renderer.system_message(question)
        self._active.add(active := _Active(rollout, episode, system))
        self._ask_for_reply(active)

    def advance(self) -> list[Rollout]:
        """Decodes a little, answers the replies that are due, and gives the rollouts that end."""
        if self._jobs:
            with self.timed("prefill"):
                self.engine.submit(self._jobs)
            self._jobs = []
        due, ended = self._waiting[:], []
        if self._replying:
            with self.timed("decode"):
                replies = decoded(self.engine, self._replying)
                ended = list(filter(None, itertools.starmap(self._take_reply, replies)))
        staying = len(self._active) - len(ended)
        if due and len(self._waiting) >= self.settings.waiting_share * staying:
            self._waiting = self._waiting[len(due) :]  # the newest get a decode call's time too
            ended += self._take_answers(due)
        for active in ended:
            self._active.remove(active)
            if active.episode:
                self.engine.release(active.key)
                if not self.task.rewards.reads_environments:
                    active.episode.close()
        return [active.rollout for active in ended]

    def close(self) -> None:
        if self.task.harness:
            self.task.harness.close_episodes()

    def _ask_for_reply(self, active: _Active) -> None:
        sequence, in_thinking = active.rollout.sequences[-1], active.rollout.in_thinking
        job = Job(
            tokens=sequence.all_tokens(),
            max_tokens=min(self.settings.max_new_tokens, self.most_tokens - len(sequence.tokens)),
            seed=(*self.seed, *active.key, active.replies),
            distribution=self.distribution,
            stop_ids=self.stops.stop_ids,
            stop_length=partial(self.stops.length, opened=in_thinking) if self.stops else None,
            cache_key=active.key if active.episode else None,
        )
        self._jobs.append(job)
        self._replying[job.seed] = job, active

    def _take_reply(self, active: _Active, sample: Sample) -> _Active | None:
        """Gives its rollout if that ends here, since nothing answers the reply."""
        rollout = active.rollout
        tokens, logprobs, routes, rollout.stopped = sample
        rollout.sequences[-1] = rollout.sequences[-1].with_reply(tokens, logprobs, routes)
        rollout.response = self.stops.text(tokens, rollout.in_thinking)
        rollout.cut_off |= not rollout.stopped
        rollout.longest_reply = max(rollout.longest_reply, len(tokens))
        active.replies += 1
        if not active.episode:
            return active

        assert self.task.harness
        turn, calls = active.episode.read(rollout.response, rollout.in_thinking)
        rollout.transcript.append(turn)
        if calls and self._is_at_a_limit(active):
            return self._unfinished(active)
        if not (calls or self.task.harness.environment):
            return active
        if rollout.group % jax.process_count() == jax.process_index():
            with self.timed("tools"):
                active.answer = active.episode.answer(rollout.response, calls)
        self._waiting.append(active)
        return None

    def _take_answers(self, due: list[_Active]) -> list[_Active]:
        """Extends each episode by its answer, and gives those that end instead."""
        assert self.task.harness
        with self.timed("tools"), self.task.harness.calls.watching():
            shared = hosts.from_each(lambda: [x.answer and x.answer() for x in due])
        ended = []
        for active, *of_each_process in zip(due, *shared, strict=True):
            answer, rollout = Answer(*next(filter(None, of_each_process))), active.rollout
            rollout.events += answer.events
            if not answer.turns:
                rollout.environment_reward = answer.reward
                rollout.environment_success = answer.success
                ended.append(active)
            elif not self._went_on(active, [Turn(*turn) for turn in answer.turns]):
                ended.append(self._unfinished(active))
        return ended

    def _went_on(self, active: _Active, turns: list[Turn]) -> bool:
        """Adds the turns and asks for the next reply, unless there is no room for that."""
        rollout, sequence = active.rollout, active.rollout.sequences[-1]
        if self._is_at_a_limit(active):
            return False
        dialogue = self.task.renderer.dialogue(rollout.question)
        tokens = dialogue.between(int(sequence.tokens[-1]), turns, active.system)
        if len(sequence.tokens) + len(tokens) >= self.most_tokens:
            return False
        rollout.sequences[-1] = sequence.with_context(tokens)
        rollout.transcript += turns
        rollout.in_thinking = dialogue.tokenizer.opens_thinking(tokens)
        self._ask_for_reply(active)
        return True

    def _is_at_a_limit(self, active: _Active) -> bool:
        tokens = len(active.rollout.sequences[-1].tokens)
        return active.replies >= self.settings.max_turns or tokens >= self.most_tokens

    def _unfinished(self, active: _Active) -> _Active:
        assert self.task.harness
        active.rollout.events.append(UNFINISHED)
        active.rollout.environment_reward = self.task.harness.unfinished_reward
        return active
