"""Rewards that wait. Concurrency is shown with barriers, and never with a clock."""

import asyncio
import random
import re
import signal
import sys
import threading
import time

import pytest

from adaroll_jax import Data, Reuse, Sampling, Tally
from adaroll_jax.data.question import Question
from adaroll_jax.rewards.protocol import Grade, Pending, TrainerState
from adaroll_jax.rewards.scoring import Rewards
from adaroll_jax.sampling.sampler import Plan, Sampler, sizes_for
from adaroll_jax.tasks.task import Task
from tests.quick_runs import untimed
from tests.rewards.test_rewards import odd
from tests.scripted import ScriptedEngine

UNIFORM = "Allocation.strategy = 'uniform'"


def with_an_alarm(response, answer):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
    return 1


def spinning(response, answer):
    """The regex holds Python's lock for all of its endless search."""
    return not re.fullmatch(r"(\d+\s*)+=", "1" * 99 * response.startswith("7"))


def test_a_whole_steps_rewards_wait_at_once_though_few_rollouts_decode_at_once(seen):
    together, async_together = threading.Barrier(32, timeout=30), asyncio.Barrier(32)

    async def judge(response):
        return await asyncio.wait_for(async_together.wait(), 30) >= 0

    rewards = [lambda: together.wait() >= 0, judge]
    few = UNIFORM, "Sampling.slots = 4"
    assert {x["reward"] for x in seen(*few, "Data.reward_workers = 64", rewards=rewards)} == {2}
    assert {x["reward"] for x in seen(*few, rewards=judge)} == {1}


def test_no_more_run_at_once_than_the_setting_allows(seen):
    running, counts, three = set(), [], threading.Barrier(3, timeout=30)

    def reward():
        running.add(threading.get_ident())
        counts.append(len(running))
        three.wait()
        running.remove(threading.get_ident())
        return 1

    seen(UNIFORM, "Allocation.group_size = 6", "Data.reward_workers = 3", rewards=reward)
    assert max(counts) == 3


@pytest.mark.parametrize("lag", [0, 5])
def test_a_run_is_the_same_however_long_each_reward_takes(run, lag):
    def dawdling(response):
        return time.sleep(random.random() / 300) or odd(response)

    async def waiting(response):
        return await asyncio.sleep(random.random() / 300) or odd(response)

    def in_batches(completions):
        return list(map(odd, completions))

    changes = f"Data.reward_lag = {lag}", "Run.eval_every = 0"
    expected = untimed(run(*changes, "Data.reward_workers = 0", rewards={"odd": odd}))
    assert len({tuple(row["group_sizes"]) for row in expected}) > 1
    for reward in (dawdling, waiting, in_batches):
        result = run(*changes, "Data.reward_workers = 32", rewards={"odd": reward})
        assert untimed(result) == expected


@pytest.mark.parametrize("kind", ["thread", "async", "main thread"])
def test_a_reward_that_hangs_is_given_up_and_counted(run, kind, caplog, monkeypatch):
    monkeypatch.setattr("adaroll_jax.rewards.calls.POLL_SECONDS", 0.01)
    released, steps = threading.Event(), []

    def blocked(response):
        return released.wait() if response.startswith("7") else 1

    async def sleeping(response):
        return await asyncio.sleep(1000 * response.startswith("7"), 1)

    changes = ["Run.steps = 1", "Run.eval_every = 0", "Data.reward_seconds = 0.3", UNIFORM]
    if kind == "main thread":
        changes.append(f"Data.reward = '{__name__}:spinning'")
    else:
        changes.append("Data.reward_workers = 2")  # so threads that hang must be replaced
    rewards = {"thread": blocked, "async": sleeping}.get(kind)
    (metrics,) = run(*changes, data=None, rewards=rewards, callbacks=[steps.append]).metrics
    released.set()
    hung = [x["response"].startswith("7") for x in steps[0].rollouts]
    assert [x["reward"] for x in steps[0].rollouts] == [0 if x else 1 for x in hung]
    assert metrics["grading_timeouts"] == sum(hung) > 2
    assert "passed Data.reward_seconds" in caplog.text


@pytest.mark.parametrize(
    ("workers", "number", "stop"),
    [
        (0, signal.SIGTERM, SystemExit),
        (4, signal.SIGHUP, SystemExit),  # which has the same handler
        (0, signal.SIGINT, KeyboardInterrupt),
        (4, signal.SIGINT, KeyboardInterrupt),
    ],
)
def test_a_signal_ends_a_run_whose_reward_hangs_and_saves_it(run, tmp_path, workers, number, stop):
    steps, released, once = [], threading.Event(), threading.Lock()

    def reward(response):
        if len(steps) == 3 and not released.is_set():
            if once.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, number)
            released.wait()
        return odd(response)

    handler = signal.signal(number, signal.default_int_handler if number == 2 else signal.SIG_DFL)
    changes = ["Data.reward_seconds = 3600", f"Data.reward_workers = {workers}"]
    try:
        with pytest.raises(stop):
            run(*changes, folder="run", rewards=reward, callbacks=[steps.append])
    finally:
        signal.signal(number, handler)
        released.set()
    assert (tmp_path / "run/checkpoints/3").is_dir()
    resumed = run(folder="run", rewards=reward)
    assert untimed(resumed) == untimed(run(rewards={"reward": odd}))


def test_a_plain_reward_stays_in_the_main_thread_unless_threads_are_asked_for(seen):
    def in_trls_way(completions):
        return [with_an_alarm(x, "") for x in completions]

    assert seen(f"Data.reward = '{__name__}:with_an_alarm'", data=None)[0]["reward"] == 1
    assert seen(rewards=in_trls_way)[0]["reward"] == 1
    assert seen(rewards=with_an_alarm, data=None)[0]["reward"] == 1
    with pytest.raises(ValueError, match=r"Set Data\.reward_workers = 0"):
        seen("Data.reward_workers = 4", rewards=with_an_alarm, data=None)


@pytest.fixture
def scheduled(llama):
    """The successes that the allocator knows at each refill, of 12 rollouts in two slots."""

    def scheduled(*, lag=0, needs_algebra=False, budget=12):
        known, data, tally = [], Data(reward_lag=lag), Tally(1)
        rewards, ready = Rewards({"it": lambda: 1}, data), Pending(lambda: Grade(1), needs_algebra)
        rewards.by_name["it"].start = lambda rollouts, _: [ready] * len(rollouts)
        tally.open([0], 12)

        def choose(tally, count):
            known.append(int(tally.successes[0]))
            return tally.fill(12, count)

        task = Task.of_all([Question("1", "", "")], llama[0].tokenizer, data, rewards=rewards)
        settings = Sampling(max_new_tokens=1)
        sizes = sizes_for(llama[0].network, settings, [task])
        sampler = Sampler(llama[0], settings, sizes, Reuse(), engine=ScriptedEngine(2))
        sampled = sampler.sample(
            {}, task, Plan(tally, choose, (0, 0, 0), 1, budget), TrainerState()
        )
        assert [*sampled.scores.success, tally.successes[0]] == [1] * 12 + [12]
        return known[:6]

    return scheduled


def test_an_outcome_counts_at_a_fixed_point_however_soon_it_is_ready(scheduled):
    assert scheduled() == [0, 2, 4, 6, 8, 10]
    assert scheduled(needs_algebra=True) == [0, 0, 2, 4, 6, 8]
    assert scheduled(lag=3) == [0, 0, 1, 3, 5, 7]
    assert scheduled(budget=0) == [0] * 6


def test_an_async_reward_that_exits_or_blocks_harms_no_later_run(seen, monkeypatch):
    monkeypatch.setattr("adaroll_jax.rewards.calls.STUCK_SECONDS", 0.1)
    released = threading.Event()

    async def exiting():
        sys.exit(0)

    async def blocking():
        released.wait()

    async def mended():
        return 1

    with pytest.raises(ValueError, match=r"'exiting' raised .*SystemExit"):
        seen(rewards=exiting)
    with pytest.raises(ValueError, match=r"passed Data\.reward_seconds"):
        seen(UNIFORM, "Data.reward_seconds = 0.1", rewards=blocking)
    assert {x["reward"] for x in seen("Data.reward_seconds = 10", rewards=mended)} == {1}
    released.set()
