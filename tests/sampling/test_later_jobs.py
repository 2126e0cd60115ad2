"""A reply depends on its job and the weights, and not on what the engine has cached."""

import numpy as np
import pytest

from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import PromptShape
from tests.model.families import write_family
from tests.models import WORDS, engine_of, job_of, load, make_programs
from tests.sampling.test_sampler import check_against_whole_sequences

SHARED = [0, 5, 7, 8, 9, 4, 4, 6, 12]
PROMPT, OTHER = [*SHARED, 13, 6], [*SHARED, 14, 15, 6]


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def family(request, llama, llama_folder, tmp_path_factory):
    """A recurrent state cannot be cut back as keys and values can, so both kinds are tried."""
    folder, (model, params) = llama_folder, llama
    if request.param != "llama":
        kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        folder = write_family(tmp_path_factory.mktemp("model"), request.param, **kinds)
        model, params = load(folder)
    return folder, make_programs(model, TokenDistribution(len(WORDS)), (23,)), params


def last_reply(programs, params, *jobs):
    """A new engine takes the jobs one after another."""
    engine = engine_of(programs, PromptShape.of([PROMPT, OTHER]), most_tokens=20)
    engine.load(params)
    for job in jobs:
        engine.submit([job])
        while not (ended := engine.step()):
            pass
    return TokenSequence(job.tokens).with_reply(ended[0].tokens, ended[0].logprobs)


def at_the_second_token(tokens, checked):
    return 2 if len(tokens) >= 2 else None


@pytest.mark.parametrize("stop_length", [None, at_the_second_token], ids=["whole", "overrun"])
def test_a_later_job_gives_one_reply_whatever_is_cached(family, stop_length, monkeypatch):
    folder, programs, params = family
    first = job_of(programs, PROMPT, (0,) * 6, cache_key="key", stop_length=stop_length)
    context = last_reply(programs, params, first).with_context([5, 10, 6]).all_tokens()
    later = job_of(programs, context, (0, 0, 0, 0, 0, 1), cache_key="key")
    afresh = last_reply(programs, params, later._replace(cache_key=None))
    check_against_whole_sequences([afresh], folder, within=1e-4)

    rewritten = last_reply(programs, params, first._replace(tokens=OTHER), later)
    counts, write = [], programs.write
    monkeypatch.setattr(programs, "write", lambda *x: counts.append(x[-1].count.sum()) or write(*x))
    continued = last_reply(programs, params, first, later)
    again = len(context) - 1 if stop_length and programs.network.shape.delta else 3
    assert counts == [len(SHARED), 1, again]
    for found in (continued, rewritten):
        np.testing.assert_array_equal(found.tokens, afresh.tokens)
        np.testing.assert_allclose(found.logprobs, afresh.logprobs, atol=1e-4)


@pytest.mark.parametrize("context", [[6], [4, *PROMPT], PROMPT])
def test_a_context_may_be_rewritten_to_any_tokens(family, context):
    folder, programs, params = family
    first = job_of(programs, PROMPT, (0,) * 6, cache_key="key")
    reply = last_reply(
        programs, params, first, first._replace(tokens=OTHER), first._replace(tokens=context)
    )
    check_against_whole_sequences([reply], folder, within=1e-4)
