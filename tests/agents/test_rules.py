"""What an agent may return, and what becomes of one that fails."""

import asyncio
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest

from adaroll_jax import InputError
from adaroll_jax.study.report import write_report
from tests.agents.runs import ask, post, run, user
from tests.agents.test_api import ONE

pytestmark = pytest.mark.usefixtures("scripted", "unsaved")


def numbered(_, job):
    return str(job.seed[4])


def number_of(base_url, api_key):
    """The rollout's, within its group."""
    return int(ask(base_url, api_key, user("hi"))["content"])


def test_a_failure_is_counted_and_never_beats_a_wrong_answer(chat_model, tmp_path, caplog):
    released, codes = threading.Event(), []

    def agent(row, base_url, api_key):
        match number_of(base_url, api_key):
            case 0:
                return 1
            case 1:
                return -3
            case 2:
                raise KeyError("oops")
            case 3:
                released.wait()
            case 4:
                codes.extend(post(base_url, api_key, {"messages": [user("a")]})[0] for _ in "abc")
            case 5:
                _, body = post(base_url, api_key, {"messages": [user("x" * 2000)]})
                assert body["error"]["code"] == "context_length_exceeded"
        return 1

    changes = {"Allocation.group_size": 6, "Data.turn_seconds": 1.0, "Sampling.max_turns": 3}
    rewards = {"short": lambda response: 1.0}
    result, _, (rollouts,) = run(chat_model(), tmp_path, agent, numbered, changes, rewards=rewards)
    released.set()
    assert [x["reward"] for x in rollouts] == [2, -2, -3, -3, -3, -3]
    assert [x["success"] for x in rollouts] == [1, 0, 0, 0, 0, 0]
    counted = ("failed_agents", "agent_errors", "agent_timeouts", "unfinished_episodes")
    assert [result.metrics[0][name] for name in counted] == [4, 1, 1, 2]
    assert codes == [200, 200, 400]
    assert "raised KeyError ('oops')" in caplog.text
    write_report([str(tmp_path)], tmp_path / "report.html")
    assert "Many agents fail" in (tmp_path / "report.html").read_text()


def test_an_async_agent_that_hangs_is_cancelled(chat_model, tmp_path):
    cancelled = threading.Event()

    async def agent(row, base_url, api_key):
        if await asyncio.to_thread(number_of, base_url, api_key):
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()
        return 1

    result, *_ = run(chat_model(), tmp_path, agent, numbered, {"Data.turn_seconds": 1.0})
    assert (result.metrics[0]["agent_timeouts"], cancelled.wait(10)) == (1, True)


@pytest.mark.parametrize("agent", [lambda *_: 1 / 0, lambda *_: 1])
def test_a_run_stops_if_every_agent_fails_or_makes_no_call(chat_model, tmp_path, agent):
    changes = {"Run.steps": 9, "Run.max_failed_steps": 2}
    with pytest.raises(InputError, match="steps 1 to 2, every agent raised"):
        run(chat_model(), tmp_path, agent, changes=changes)


def test_returned_text_goes_to_the_rewards(chat_model, tmp_path):
    def agent(row, base_url, api_key):
        return row["word"] * number_of(base_url, api_key)

    def right(response, word):
        return response == word

    given = {"data": [{"word": x} for x in "abcde"], "rewards": right}
    changes = {"Allocation.strategy": "auto", "Run.eval_every": 1}
    result, _, (rollouts,) = run(chat_model(), tmp_path, agent, numbered, changes, **given)
    assert [x["rewards"] for x in rollouts] == [{"agent": None, "right": x} for x in (0, 1)]
    assert (result.metrics[0]["allocator"], result.evaluations[0]["pass@1"]) == ("auto", 1 / 8)
    with pytest.raises(InputError, match="no final answer for the maths grader"):
        run(chat_model(), tmp_path / "none", agent, numbered, data=given["data"])


def knows_the_answer(row, base_url, api_key):
    ask(base_url, api_key, user("Yes or no?"), max_tokens=1)
    return row.get("known", row["answer"])


def test_a_returned_answer_needs_no_box_and_a_row_without_one_is_ungraded(chat_model, tmp_path):
    rows = [{"question": f"\\boxed{{}} {x}?", "answer": x, "known": "1"} for x in ("1", "2", "")]
    given = {"data": rows, "eval_data": [{"question": "5", "answer": "5"}]}
    changes = {"Allocation.batch_size": 3}
    _, _, (rollouts,) = run(chat_model(), tmp_path, knows_the_answer, changes=changes, **given)
    assert sorted(str(x["success"]) for x in rollouts) == ["0", "0", "1", "1", "None", "None"]


def test_beside_a_teacher_the_grader_only_reports_on_a_returned_answer(chat_model, tmp_path):
    result, *_ = run(chat_model(), tmp_path, knows_the_answer, teacher=chat_model())
    assert (result.metrics[0]["accuracy"], result.metrics[0]["reward"]) == (1, 0)


def test_a_number_decides_only_its_own_rollout_and_a_reward_gets_the_rows_chat(
    chat_model, tmp_path
):
    def agent(row, base_url, api_key):
        return ["right", 0, 1, "wrong"][number_of(base_url, api_key)]

    def right(prompts, completions):
        assert all(x[0]["content"].startswith("Say") for x in prompts)
        return [x[-1]["content"] == "right" for x in completions]

    given = {"data": [{"prompt": [user(f"Say {x}")]} for x in "abcde"], "rewards": right}
    changes = {"Allocation.group_size": 4, "Run.steps": 2}
    _, _, steps = run(chat_model(), tmp_path, agent, numbered, changes, **given)
    assert [[x["success"] for x in rollouts] for rollouts in steps] == [[1, 0, 1, 0]] * 2


def test_no_penalty_puts_a_wrong_answer_below_a_failure(chat_model, tmp_path, scripted):
    def agent(row, base_url, api_key):
        if len(ask(base_url, api_key, user("hi"))["content"]) < 9:
            raise asyncio.CancelledError
        return -1

    def script(_, job):
        return "x" * (1 + 120 * (job.seed[4] == 1))

    changes = {"Objective.overlong_tokens": 64, "Run.eval_every": 1, "Run.eval_samples": 1}
    result, *_ = run(chat_model(), tmp_path, agent, script, changes)
    assert not scripted[0].rows.advantage.any()
    evaluation = result.evaluations[0]
    assert (evaluation["failed_agents"], evaluation["reward"]) == (evaluation["questions"], None)


def test_an_agent_that_retries_for_ever_is_given_up(chat_model, tmp_path):
    def agent(row, base_url, api_key):
        is_stuck = number_of(base_url, api_key)
        while is_stuck and post(base_url, api_key, {"messages": [user("a")]})[0] != 401:
            pass
        return 1

    changes = {"Data.turn_seconds": 0.5, "Sampling.max_turns": 1}
    _, _, (rollouts,) = run(chat_model(), tmp_path, agent, numbered, changes)
    assert [x["reward"] for x in rollouts] == [1, 0]


def test_calls_at_once_are_charged_only_the_tokens_that_they_use(chat_model, tmp_path):
    def agent(row, base_url, api_key):
        with ThreadPoolExecutor(4) as threads:
            return len(list(threads.map(lambda _: number_of(base_url, api_key), range(4))))

    result, *_ = run(chat_model(), tmp_path, agent, numbered, {"Sampling.max_episode_tokens": 128})
    assert (result.metrics[0]["failed_agents"], result.metrics[0]["reward"]) == (0, 4)


def test_a_client_that_leaves_during_decoding_harms_no_other_call(chat_model, tmp_path, scripted):
    has_left = threading.Event()

    def script(prompt, job):
        assert has_left.wait(60)
        return "lost" if "first" in prompt else "ok"

    def agent(row, base_url, api_key):
        with (
            openai.OpenAI(base_url=base_url, api_key=api_key, timeout=0.5, max_retries=0) as client,
            pytest.raises(openai.APITimeoutError),
        ):
            client.chat.completions.create(model="any", messages=[user("first")])
        time.sleep(0.5)  # for the server to notice
        has_left.set()
        return ask(base_url, api_key, user("second"))["content"] == "ok"

    _, _, (rollouts,) = run(chat_model(), tmp_path, agent, script, ONE)
    assert [x["reward"] for x in rollouts] == [1]
    assert scripted[0].rows.mask.sum() == len("ok") + 1


def test_what_cannot_work_is_refused(chat_model, tmp_path):
    def agent(row, base_url, api_key):
        return [number_of(base_url, api_key)]

    def tool(a: int) -> int:
        """Does nothing."""

    with pytest.raises(InputError, match=r"function of \(row, base_url, api_key\)"):
        run(chat_model(), tmp_path, lambda row: 1)
    with pytest.raises(InputError, match="runs its own tools"):
        run(chat_model(), tmp_path, agent, tools=[tool])
    with (
        mock.patch("adaroll_jax.agents.agent.jax", process_count=lambda: 2),
        pytest.raises(InputError, match="one process only"),
    ):
        run(chat_model(), tmp_path, agent)
    with pytest.raises(InputError, match="must return its final answer as text"):
        run(chat_model(), tmp_path, agent, numbered)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts Linux's descriptors")
def test_256_agents_run_at_once_and_leave_nothing_open(chat_model, tmp_path):
    def open_sockets():
        names = (f"/proc/self/fd/{x}" for x in os.listdir("/proc/self/fd"))
        return sum("socket" in os.readlink(x) for x in names if os.path.lexists(x))

    together, counter = threading.Barrier(256), itertools.count()

    def agent(row, base_url, api_key):
        together.wait(60)
        number_of(base_url, api_key)
        return next(counter) % 2

    changes = {"Allocation.batch_size": 4, "Allocation.group_size": 64, "Sampling.slots": 256}
    before = open_sockets()
    result, *_ = run(chat_model(), tmp_path, agent, numbered, changes | {"Run.steps": 2})
    assert [row["reward"] for row in result.metrics] == [0.5, 0.5]
    assert open_sockets() <= before
    assert "adaroll-server" not in [thread.name for thread in threading.enumerate()]
