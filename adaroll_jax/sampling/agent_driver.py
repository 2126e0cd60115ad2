"""Runs an agent for each rollout, and answers its calls from the engine.

Agents run in their own time, so the order of their calls varies. No token depends on that order.
An adaptive allocator hears of the rollouts in the order in which they started.
"""

import collections
import math
import queue
import time
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any

from adaroll_jax.agents.agent import HUNG, RAISED, SILENT, Agent
from adaroll_jax.agents.api import ApiError, Request
from adaroll_jax.agents.call import ApiCall, wrong_key
from adaroll_jax.agents.trace import Exchange, Trace
from adaroll_jax.base.errors import first_line
from adaroll_jax.base.signals import Signals
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.data.rollout import Rollout, TokenSequence
from adaroll_jax.episodes.environment import read_outcome
from adaroll_jax.episodes.harness import UNFINISHED
from adaroll_jax.model.chat import Turn
from adaroll_jax.rewards.calls import drop_loop_if_stuck
from adaroll_jax.sampling.chat_job import ChatJob, too_long
from adaroll_jax.sampling.completions import Sample, decoded
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Engine, Job
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.tasks.task import Task

# An idle engine waits so long for one more call, since a batch costs little more than one job.
GATHERING_SECONDS = 0.03
MOST_GATHERING_SECONDS = 1.0  # in all


@dataclass(eq=False)
class _Active:
    """A rollout that has not been given back."""

    rollout: Rollout
    trace: Trace
    api_key: str = ""
    outcome: Future[Any] = field(default_factory=Future)
    open_calls: set[ApiCall] = field(default_factory=set)
    idle_since: float = field(default_factory=time.monotonic)
    tokens: int = 0  # after its sequences' prompts
    has_ended: bool = False
    has_cache: bool = False

    @property
    def key(self) -> tuple[int, int]:
        return self.rollout.group, self.rollout.number


_Asked = tuple[Job, tuple[_Active, Exchange, ChatJob]]


@dataclass
class AgentDriver:
    """As `Driver`, for a task that has an agent."""

    engine: Engine
    settings: Sampling
    distribution: TokenDistribution
    stop_ids: tuple[int, ...]
    sizes: Sizes
    signals: Signals
    agent: Agent
    task: Task
    seed: tuple[int, int, int]
    timed: Stopwatch
    is_ordered: bool

    def __post_init__(self) -> None:
        self._context = self.sizes.prompt.longest + self.sizes.most_tokens
        self._active: list[_Active] = []  # in the order of starting
        self._events = queue.SimpleQueue[tuple[_Active, ApiCall | None]]()  # None: it has returned
        self._queued = collections.deque[_Asked]()
        self._running: dict[tuple[int, ...], _Asked] = {}  # by the job's seed

    def __len__(self) -> int:
        return len(self._active)

    def start(self, index: int, group: int, number: int) -> None:
        question, events = self.task.questions[index], self._events
        trace = Trace(self.task.prompter, self._context, self.settings.stop)
        active = _Active(Rollout(question, [], group, number), trace)
        self._active.append(active)
        with self.timed("tools"):
            active.api_key = self.agent.server.admit(lambda call: events.put((active, call)))
            active.outcome = self.agent.start(question, active.api_key)
        active.outcome.add_done_callback(lambda _: events.put((active, None)))

    def advance(self) -> list[Rollout]:
        """Answers calls until a rollout is due."""
        while True:
            due = self._active[:1] if self.is_ordered else self._active
            if ended := [x for x in due if x.has_ended]:
                self._active = [x for x in self._active if not (x.has_ended and x in ended)]
                return [x.rollout for x in ended]
            self.signals.stop_if_asked()
            with self.timed("tools"):
                self._listen()
                self._give_up_on_the_idle()
            self._decode()

    def close(self) -> None:
        for active in self._active:
            self._dismiss(active)
        while not self._events.empty():
            if call := self._events.get()[1]:
                call.refuse(wrong_key())

    def _listen(self) -> None:
        deadline = time.monotonic() + MOST_GATHERING_SECONDS
        while True:
            for _ in range(self._events.qsize()):
                self._hear(*self._events.get())
            if time.monotonic() > deadline or not self._should_wait():
                return
            try:
                self._hear(*self._events.get(timeout=GATHERING_SECONDS))
            except queue.Empty:
                return

    def _should_wait(self) -> bool:
        live = [x for x in self._active if not x.has_ended]
        if self._running or not self._queued:
            return bool(live) and not self._running
        busy = sum(not (x.open_calls or x.rollout.failure) for x in live)
        return busy > self.settings.waiting_share * len(live)

    def _hear(self, active: _Active, call: ApiCall | None) -> None:
        if call and active.has_ended:
            call.refuse(wrong_key())
        elif call:
            with call.refusing_on_failure():
                self._take(active, call)
        elif not active.has_ended:
            self._take_result(active)

    def _take(self, active: _Active, call: ApiCall) -> None:
        exchange, settings = active.trace.exchange_for(call.request), self.settings
        asked = ChatJob(call, exchange.chat, exchange.prompt, self.task.prompter, settings.stop)
        room = self._room(active, exchange)
        most = min(call.request.most_tokens or room, settings.max_new_tokens, room)
        job = asked.job(
            most,
            seed=(*self.seed, *active.key, exchange.address),
            distribution=self.distribution,
            stop_ids=self.stop_ids,
            cache_key=active.key,
        )
        self._note_sampling(call.request)
        active.trace.exchanges.append(exchange)
        active.open_calls.add(call)
        self._queued.append((job, (active, exchange, asked)))

    def _room(self, active: _Active, exchange: Exchange) -> int:
        """The tokens that a reply may have. A call that passes a limit fails its rollout.

        Only its own sequence shortens a reply, since other calls may end before or after it.
        """
        most, context = self.sizes.most_tokens, self._context
        if len(exchange.prompt) >= context:
            error = too_long(context)
        elif len(active.trace.exchanges) >= (calls := self.settings.max_turns):
            error = ApiError(f"The rollout has made its Sampling.max_turns = {calls} calls.")
        elif active.tokens + len(exchange.context) >= most:
            error = ApiError(f"The rollout has used its {most} of Sampling.max_episode_tokens.")
        else:
            return min(most - exchange.depth, context - len(exchange.prompt))
        self._fail(active, UNFINISHED, f"passed a limit. {error}")
        raise error

    def _note_sampling(self, request: Request) -> None:
        for name in ("temperature", "top_p", "top_k", "min_p"):
            if getattr(request, name) not in (None, getattr(self.distribution, name)):
                self.agent.warn_once(
                    "sampling",
                    "The agent asks for its own temperature, top_p, top_k or min_p. The run's "
                    "apply instead, since the update must score the distribution that was sampled.",
                )

    def _decode(self) -> None:
        jobs = []
        while self._queued and len(self._running) < self.engine.capacity:
            job, (active, *_) = asked = self._queued.popleft()
            if not active.has_ended:
                self._running[job.seed], active.has_cache = asked, True
                jobs.append(job)
        if jobs:
            with self.timed("prefill"):
                self.engine.submit(jobs)
        if self._running:
            with self.timed("decode"):
                samples = list(decoded(self.engine, self._running))
            with self.timed("tools"):
                for owner, sample in samples:
                    self._answer(*owner, sample)

    def _answer(self, active: _Active, exchange: Exchange, asked: ChatJob, sample: Sample) -> None:
        active.open_calls.discard(asked.call)
        if active.has_ended:
            self._release(active)
            return
        exchange.reply = asked.answer(sample)  # one that the agent never gets is not learnt
        active.tokens += len(exchange.context) + len(sample.tokens)
        active.idle_since = time.monotonic()

    def _take_result(self, active: _Active) -> None:
        outcome = active.outcome
        if error := CancelledError() if outcome.cancelled() else outcome.exception():
            name = type(error).__name__
            self._fail(active, RAISED, f"raised {name} ({first_line(error)}).", kind=name)
            self._end(active)
            return
        if not any(exchange.reply for exchange in active.trace.exchanges):
            self._fail(active, SILENT, "made no call to its base_url that could be answered.")
        self._end(active, outcome.result())

    def _give_up_on_the_idle(self) -> None:
        since = time.monotonic() - (seconds := self.agent.seconds)
        idle = [x for x in self._active if not (x.has_ended or x.open_calls)]
        for active in (hung := [x for x in idle if x.idle_since < since]):
            self._fail(
                active, HUNG, f"neither called nor returned in Data.turn_seconds = {seconds}."
            )
            self._end(active)
        if hung:
            drop_loop_if_stuck()

    def _fail(self, active: _Active, failure: str, cause: str, kind: str = "") -> None:
        if not active.rollout.failure:
            active.rollout.failure, origin = failure, active.rollout.question.origin
            self.agent.warn_once(
                failure + kind,
                f"On {origin}, the agent {cause} Such a rollout gets the lowest reward, and the "
                f"log counts it in {failure}.",
            )

    def _end(self, active: _Active, result: Any = None) -> None:
        """With no `result`, the rewards are given the last reply."""
        rollout, trace = active.rollout, active.trace
        self._dismiss(active)
        self._release(active)
        replies = [x.reply for x in trace.exchanges if x.reply]
        rollout.sequences = trace.sequences() or [TokenSequence(self.stop_ids[:1])]
        rollout.transcript, rollout.calls = trace.transcript(), len(replies)
        rollout.longest_reply = max((len(x.tokens) for x in replies), default=0)
        rollout.cut_off, rollout.environment_reward = not all(x.stopped for x in replies), math.nan
        if rollout.failure:
            return
        rollout.response, rollout.stopped = replies[-1].message.content, replies[-1].stopped
        if result is not None:
            value = read_outcome(result, "The agent", "its final answer", rollout.question.origin)
            if not isinstance(value, str):
                rollout.environment_reward, rollout.environment_success = value
            elif value.strip() != rollout.response.strip():  # so it is not what was cut off
                rollout.response, rollout.stopped = value, True
                rollout.transcript.append(Turn("assistant", value))

    def _dismiss(self, active: _Active) -> None:
        active.has_ended = True
        self.agent.server.revoke(active.api_key)
        active.outcome.cancel()
        for call in active.open_calls:
            call.refuse(wrong_key())

    def _release(self, active: _Active) -> None:
        """Once the last of its jobs has left the engine."""
        if active.has_cache and not any(x[0] is active for _, x in self._running.values()):
            self.engine.release(active.key)
