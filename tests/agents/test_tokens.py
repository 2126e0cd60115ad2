"""What is learnt of an agent's calls is exactly what was sampled."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from adaroll_jax import train
from adaroll_jax.agents.api import Request
from adaroll_jax.agents.prompter import Prompter
from tests.agents.runs import ROWS, ask, config_of, run, user
from tests.agents.test_api import ADD, CALL, ONE
from tests.data.templates import tokenizers_for
from tests.quick_runs import untimed

THOUGHT = "<think>\nhm\n</think>\n\n"


def learnt_replies(batch):
    """Each run of trained tokens: all that came before it, itself, and its log-probabilities."""
    prompts, rows, found = batch.prompts, batch.rows, []
    for number, tokens, mask, logprobs in zip(
        batch.prompt_id, rows.tokens, rows.mask, rows.sampled_logprobs, strict=True
    ):
        prefix = prompts.prefix[number, : prompts.prefix_length[number]]
        prompt = [*prompts.shared, *prefix, prompts.last_token[number]]
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        found += [([*prompt, *tokens[:a]], [*tokens[a:b]], [*logprobs[a:b]]) for a, b in edges]
    return sorted(found)


def goes_on(call):
    first = call(user("one"))
    call(user("one"), first, user("two"))


def uses_a_tool(call):
    first = call(user("one"), tools=[ADD])
    call(user("one"), first, {"role": "tool", "content": "2"}, tools=[ADD])


def keeps_no_thinking(call):
    first = call(user("one"), tools=[ADD])
    first = {name: x for name, x in first.items() if "reasoning" not in name}
    call(user("one"), first, {"role": "tool", "content": "2"}, tools=[ADD])


def summarises(call):
    goes_on(call)
    call(user("So far: one and two"))


def edits_the_reply(call):
    call(user("one"), call(user("one")) | {"content": "other"}, user("two"))


def calls_twice_at_once(call):
    with ThreadPoolExecutor() as threads:
        list(threads.map(call, [user("one"), user("one")]))


def forks(call):
    first = call(user("one"))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda text: call(user("one"), first, user(text)), ["two", "three"]))


@pytest.mark.parametrize(
    ("family", "reply", "program", "sequences", "continuations"),
    [
        ("qwen2_5", "ab", goes_on, 1, 1),  # encoded again, "ab" would be one token
        ("qwen2_5", f"ab {CALL}", uses_a_tool, 1, 1),  # the template would space its JSON
        ("qwen2_5", f"{CALL} It gave 7.", uses_a_tool, 2, 0),  # which the agent never gets
        ("qwen3", THOUGHT + CALL, uses_a_tool, 1, 1),
        ("qwen3", THOUGHT + "a</think>b", goes_on, 2, 0),
        ("qwen3", THOUGHT + CALL, keeps_no_thinking, 2, 0),
        ("qwen3", THOUGHT + "ab", goes_on, 2, 0),  # the template drops it after a user's turn
        ("qwen2_5", "ab", summarises, 2, 1),
        ("qwen2_5", "ab", edits_the_reply, 2, 0),
        ("qwen2_5", "ab", calls_twice_at_once, 2, 0),
        ("qwen2_5", "ab", forks, 2, 2),
    ],
)
def test_each_sampled_token_is_learnt_once_in_the_context_that_it_had(
    chat_model, tmp_path, scripted, unsaved, family, reply, program, sequences, continuations
):
    def agent(row, base_url, api_key):
        program(lambda *messages, **options: ask(base_url, api_key, *messages, **options))
        return 1

    _, completions, _ = run(chat_model(family), tmp_path, agent, lambda *_: reply, ONE)
    (batch,) = scripted
    sampled = [(x.job.tokens, x.tokens, [*np.float32(x.logprobs)]) for x in completions]
    assert learnt_replies(batch) == sorted(sampled)
    assert batch.rows.mask.any(axis=1).sum() == sequences
    assert batch.rows.weight.sum() == pytest.approx(1)
    assert len({x.job.seed for x in completions}) == len(completions)
    first = completions[0].job.tokens + completions[0].tokens
    assert sum(x.job.tokens[: len(first)] == first for x in completions) == continuations


NO_THINKING = {"role": "system", "content": "/no_think"}


@pytest.mark.parametrize(
    ("family", "changes", "opening", "later", "reply", "sequences"),
    [
        ("qwen2_5", {}, [], user("two"), "xy", 1),
        ("smollm3", {}, [NO_THINKING], user("two"), "xy", 1),
        ("qwen2_5", {}, [], {"role": "tool", "content": "2"}, "xy", 2),
        ("qwen3", {}, [], user("two"), "So <think>hm</think>xy", 2),
        ("qwen2_5", {"Data.chat": False}, [], user("two"), "xy", 1),
        ("qwen2_5", {"Data.chat": False, "Sampling.stop": ["y"]}, [], user("two"), "xy", 1),
    ],
)
def test_training_shows_the_model_what_serving_will(
    chat_model, tmp_path, scripted, unsaved, family, changes, opening, later, reply, sequences
):
    sent, changes = [*opening, user("one")], ONE | changes

    def agent(row, base_url, api_key):
        sent.extend([ask(base_url, api_key, *sent), later])
        ask(base_url, api_key, *sent)
        return 1

    _, completions, _ = run(chat_model(family), tmp_path, agent, lambda *_: reply, changes)
    config = config_of(chat_model(family), changes)
    prompter = Prompter(tokenizers_for(family, ["ab"])[0], config.data)
    served = prompter.chat(Request(messages=sent), config.sampling.stop)
    assert completions[1].job.tokens == prompter.encode(served, 4096)
    assert scripted[0].rows.mask.any(axis=1).sum() == sequences


def jittery(row, base_url, api_key):
    def call(*messages):
        time.sleep(random.random() / 20)
        return ask(base_url, api_key, *messages, temperature=0)

    opening = user(row["question"])
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(call, [opening, user("And?")])
    return len(call(opening, first, user("x" + second["content"]))["content"].encode()) % 2


@pytest.mark.parametrize("strategy", ["auto", "adaroll", "until_solved"])
def test_timing_changes_nothing(chat_model, tmp_path, scripted, unsaved, strategy):
    changes = {"Allocation.strategy": strategy, "Allocation.batch_size": 4, "Run.steps": 2}
    changes |= {"Allocation.group_size": 4}

    def script(_, job):
        return "x" * np.random.default_rng(job.seed).integers(1, 9)

    runs = [run(chat_model(), tmp_path / x, jittery, script, changes)[0] for x in "ab"]
    assert untimed(runs[0]) == untimed(runs[1])
    assert 0 < runs[0].metrics[0]["reward"] < 1
    np.testing.assert_array_equal(scripted[1].rows.tokens, scripted[3].rows.tokens)


@pytest.mark.slow
def test_a_real_run_with_a_teacher_scores_what_it_sampled_and_resumes(chat_model, tmp_path, caplog):
    changes = {"Sampling.max_new_tokens": 4, "Sampling.max_episode_tokens": 96}
    changes |= {"Sampling.halvings": 0, "Data.max_prompt_tokens": 256, "Allocation.group_size": 4}
    changes |= {"Run.eval_every": 2, "Run.eval_samples": 2, "Run.steps": 2}
    config = config_of(chat_model(), changes)
    given = {"data": ROWS, "agent": jittery, "teacher": chat_model()}
    whole = train(config, tmp_path / "whole", **given)
    assert caplog.text.count("asks for its own temperature") == 1
    train(config.replace({"Run.steps": 1, "Run.eval_every": 0}), tmp_path / "parts", **given)
    parts = train(config, tmp_path / "parts", **given)
    assert max(row["logprob_gap"] for row in whole.metrics) < 1e-4
    assert whole.metrics[0]["teacher_kl"] < 1e-6 < whole.metrics[1]["teacher_kl"]
    for name in ("tokens", "reward", "entropy", "grad_norm"):
        assert parts.metrics[1][name] == pytest.approx(whole.metrics[1][name], rel=1e-4)
    held_out = whole.model.evaluate(ROWS[:2], samples=2)
    assert (held_out["questions"], held_out["ungraded"]) == (2, 0)
