"""Replies that span many pages, in a pool that grows, shrinks or runs out."""

import collections
import dataclasses

import numpy as np
import pytest

from adaroll_jax import InputError, Mesh, Model
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.model.known_shapes import QWEN_3_4B
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.paged_attention import over_the_pool
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.paged import sizes
from adaroll_jax.sampling.paged.pool import Pool, _Numbers
from adaroll_jax.sampling.paged.scheduler import Scheduler
from adaroll_jax.sampling.prompts import PromptShape
from tests.models import WORDS, engine_of, job_of, load, make_programs, sample
from tests.sampling.test_sampler import check_against_whole_sequences

SHARED = [0, 5, 7, 8, 9, 4, 4, 6, 12]
PROMPTS = [[*SHARED, *[13 + n] * size] for n, size in enumerate((1, 20, 3, 11))]
LIMITS = np.random.default_rng(0).integers(20, 91, size=(4, 3))
PAGE, FEWEST_PAGES = 4, 30 + 7 + 3


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(sizes, "CPU_PAGE", PAGE)
    monkeypatch.setattr(sizes, "FIRST_POSITIONS", 40)
    monkeypatch.setattr("adaroll_jax.sampling.paged.prefill.CPU_WIDTHS", (32,))


@pytest.fixture
def calls(monkeypatch):
    """Counts the preemptions, and the pool's changes of size."""
    calls = collections.Counter()
    for owner, method in (
        (Scheduler, Scheduler._preempt),
        (Pool, Pool._resize),
        (_Numbers, _Numbers.compact),
    ):

        def counted(*arguments, method=method):
            calls[method.__name__] += 1
            return method(*arguments)

        monkeypatch.setattr(owner, method.__name__, counted)
    return calls


def programs_of(model, **changes):
    settings = {"max_new_tokens": 90, "decode_steps": 8} | changes
    return make_programs(model, TokenDistribution(len(WORDS)), (23,), **settings)


@pytest.fixture(scope="module")
def programs(llama):
    return programs_of(llama[0])


def test_a_pool_that_grows_while_its_slots_halve_equals_whole_sequences(llama, llama_folder, calls):
    replies = sample(programs_of(llama[0], halvings=1), llama[1], PROMPTS, 3, limits=LIMITS)
    assert replies.length.tolist() == LIMITS.ravel().tolist()
    assert (calls["_resize"] > 0, calls["_preempt"]) == (True, 0)
    check_against_whole_sequences(replies.sequences, llama_folder)


@pytest.mark.parametrize("reads_all", [False, True], ids=["live pages", "the whole pool"])
def test_a_preempted_reply_keeps_its_tokens_and_ends_as_it_would_have(
    llama, llama_folder, programs, calls, reads_all, monkeypatch
):
    expected, cramped = sample(programs, llama[1], PROMPTS, 3, limits=LIMITS), programs
    if reads_all:
        monkeypatch.setattr(sizes, "POOL_STEP", 1.1)
        network = (model := load(llama_folder)[0]).network
        network.kernels, cramped = network.kernels._replace(paged=over_the_pool), programs_of(model)
    calls.clear()
    replies = sample(cramped, llama[1], PROMPTS, 3, limits=LIMITS, pages=FEWEST_PAGES + 5)
    assert calls["_preempt"] > 2
    assert not reads_all or calls["compact"] > 0
    np.testing.assert_array_equal(replies.tokens, expected.tokens)
    np.testing.assert_allclose(replies.logprobs, expected.logprobs, atol=1e-5)


def test_a_group_shares_its_prompts_full_pages_and_every_page_comes_back(llama, programs):
    engine = engine_of(programs, PromptShape.of(PROMPTS))
    engine.load(llama[1])
    pool = engine.scheduler.pool
    engine.submit([job_of(programs, PROMPTS[1], (n,) * 6, max_tokens=4) for n in range(4)])
    prompt = 28 // PAGE + 1  # the shared start's last page is not full, and so is copied
    assert engine.sizes.most_pages - pool.free(0) == prompt + 4
    assert len(engine.step()) == 4
    assert engine.sizes.most_pages - pool.free(0) == prompt


def test_episodes_that_wait_for_tools_give_up_their_pages_before_the_engine_stalls(
    llama, llama_folder, programs
):
    engine, replies = engine_of(programs, PromptShape.of(PROMPTS), pages=FEWEST_PAGES), {}
    engine.load(llama[1])
    for turn in range(2):
        contexts = [[*PROMPTS[n], *replies.get(n, ()), *[6, 7] * turn] for n in range(4)]
        jobs = [job_of(programs, x, (turn, n) * 3, cache_key=n) for n, x in enumerate(contexts)]
        engine.submit([job._replace(max_tokens=40) for job in jobs])
        ended = []
        while len(ended) < 4:
            ended += engine.step()
        replies = {x.job.cache_key: x.tokens for x in ended}
    sequences = [TokenSequence(x.job.tokens).with_reply(x.tokens, x.logprobs) for x in ended]
    check_against_whole_sequences(sequences, llama_folder)


def test_the_slots_follow_from_the_memory_and_too_little_is_refused():
    network = Network(QWEN_3_4B, Model(dtype="bfloat16"), make_mesh(Mesh()), memory=72 * 2**30)
    network.on_cpu = False
    short, long = (sizes.Sizes(network, PromptShape(1024), n) for n in (1024, 16_384))
    token = 2 * 36 * 8 * 128 * 2  # bytes
    assert long.page_bytes == 128 * token
    assert long.room == pytest.approx(0.88 * network.memory - 6 * 4.022e9, rel=1e-3)
    fitted = long.with_slots(None, 512)
    assert fitted.slots == long.room // (4352 * token)
    assert fitted.most_pages == long.room // long.page_bytes
    assert [short.with_slots(*x).slots for x in [(None, 512), (None, 9), (300, 512)]] == [
        256,
        9,
        300,
    ]
    with pytest.raises(InputError, match=r"room to cache [\d,]+ tokens, and one rollout can need"):
        dataclasses.replace(fitted, held=55 * 2**30).check()
