import asyncio
import contextlib
import functools
import itertools
import json
import sys
import threading

import jax
import jax.numpy as jnp
import pytest

from adaroll_jax import InputError, ToolError, load_config, load_model, train
from adaroll_jax.data.arithmetic import arithmetic_rows
from adaroll_jax.model.network import Network
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.study.report import write_report
from tests.cli.commands import without_pictures
from tests.episodes.actor import Actor
from tests.quick_runs import untimed, without_checkpoints

ROWS = [{"prompt": f"{n}+1", "secret": n + 1} for n in range(10)]
SETTINGS = [
    *("WarmStart.steps = 0", "Run.steps = 1", "Run.eval_every = 0", "Allocation.batch_size = 2"),
    *("Allocation.strategy = 'uniform'", "Allocation.group_size = 2", "Data.prompt = '{question}'"),
    *("Sampling.max_new_tokens = 200", "Data.max_prompt_tokens = 1000"),
]


def add(a: int, b: int = 1) -> int:
    """Adds two numbers."""
    return a + b


def fail() -> None:
    """Raises."""
    raise KeyError("lost")


def leave() -> None:
    """Exits."""
    sys.exit(3)


async def hang() -> None:
    """Never returns."""
    await asyncio.Event().wait()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def says_5(response):
    return response == "5"


class Game:
    def __init__(self, row):
        self.secret, self.heard = row.pop("secret"), 0

    def prompt(self):
        return [{"role": "user", "content": "Guess."}]

    def step(self, reply):
        self.heard += 1
        return 1 / self.heard if reply == "yes" else f"{self.secret} is not {reply}"


drawn_once = functools.cache(Network.random_params)


@pytest.fixture
def act(scripted, monkeypatch, tmp_path_factory):
    """Trains on the replies given, and returns the last step's metrics and first rollout.

    It saves only in a `folder` that is given.
    """
    monkeypatch.setattr(Network, "random_params", lambda *x: jax.tree.map(jnp.copy, drawn_once(*x)))

    def act(replies, *settings, delay=lambda number: 1, folder=None, **objects):
        def make(_, sizes):
            script = replies if callable(replies) else lambda turn, _: replies[turn % len(replies)]
            return Actor(script, Tokenizer.of_bytes(), sizes, delay)

        monkeypatch.setattr("adaroll_jax.sampling.sampler.PagedEngine", make)
        config, steps = load_config("tiny", [*SETTINGS, *settings]), []
        objects = {"data": ROWS, "callbacks": [steps.append]} | objects
        with contextlib.nullcontext() if folder else without_checkpoints():
            act.result = train(config, folder or tmp_path_factory.mktemp("run"), **objects)
        return steps[-1].metrics, steps[-1].rollouts[0]

    return act


def said(rollout):
    return [message["content"] for message in rollout["transcript"]]


@pytest.mark.parametrize(
    ("reply", "answer", "counted", "workers"),
    [
        (call("add", a=2, b="3"), "5", None, None),
        ('<tool_call>{"name": "add", ', "not valid JSON", "malformed_calls", None),
        ("<tool_call>__import__('os')._exit(9)", "not valid JSON", "malformed_calls", None),
        ("<tool_call>[1]</tool_call>", "must be an object", "malformed_calls", None),
        (call("add", a="two"), "a: Input should be a valid integer", "malformed_calls", None),
        (call("add", a=1, c=1), "c: Extra inputs", "malformed_calls", None),
        (call("exec", code="1"), "no tool 'exec'. The tools are add, fail", "unknown_tools", None),
        (call("fail"), "fail raised KeyError.", "tool_errors", None),
        (call("fail"), "fail raised KeyError.", "tool_errors", 2),
        (call("leave"), "leave raised SystemExit", "tool_errors", None),
        (call("leave"), "leave raised SystemExit", "tool_errors", 2),
        (call("hang"), "hang took too long", "tool_timeouts", None),
        (call("hang"), "hang took too long", "tool_timeouts", 0),
    ],
)
def test_every_call_is_answered_in_text_and_counted(act, reply, answer, counted, workers):
    settings = [f"Data.reward_workers = {workers}", "Allocation.batch_size = 1"]
    settings += ["Data.turn_seconds = 0.05"] * (counted == "tool_timeouts")
    metrics, rollout = act([reply, "5"], *settings, tools=[add, fail, leave, hang], rewards=says_5)
    assert [x["role"] for x in rollout["transcript"]] == ["assistant", "tool", "assistant"]
    assert answer in said(rollout)[1]
    faults = ("malformed_calls", "unknown_tools", "tool_errors", "tool_timeouts")
    assert {name: metrics[name] for name in faults} == {x: 2 * (x == counted) for x in faults}
    assert (metrics["tool_calls"], metrics["turns"], metrics["reward"]) == (2, 2, 1)
    assert metrics["tokens"] == 2 * (len(reply) + 1 + 2)


def test_several_calls_are_answered_in_order_and_thinking_calls_nothing(act):
    reply = f"<think>{call('fail')}</think>{call('add', a=1)}{call('add', a=7)}"
    reply += f"<think>{call('fail')}</think>"
    _, rollout = act([reply, "5"], "Sampling.max_new_tokens = 400", tools=[add], rewards=says_5)
    assert said(rollout)[1:] == ["2", "8", "5"]


def test_rewards_can_read_the_whole_episode(act):
    def tidy(response, transcript):
        return len(transcript)

    def of_trl(completions, **_):
        return [
            len(x) + (x[1] == {"role": "tool", "name": "add", "content": "3"}) for x in completions
        ]

    rows = [{"prompt": [{"role": "user", "content": str(n)}]} for n in range(5)]
    metrics, _ = act([call("add", a=2), "5"], tools=[add], rewards=[tidy, of_trl], data=rows)
    assert (metrics["rewards/tidy"], metrics["rewards/of_trl"]) == (3, 4)


@pytest.mark.parametrize(
    ("setting", "turns"),
    [("Sampling.max_turns = 3", 3), ("Sampling.max_episode_tokens = 230", 3), ("Run.seed = 1", 8)],
)
def test_an_episode_that_reaches_a_limit_ends_and_is_scored(act, setting, turns):
    metrics, _ = act([call("add", a=2)], setting, tools=[add], rewards=lambda response: 0.5)
    assert (metrics["turns"], metrics["unfinished_episodes"], metrics["reward"]) == (turns, 4, 0.5)


def test_a_result_that_passes_the_models_context_ends_the_episode(act):
    def ramble() -> str:
        """Says too much."""
        return "x" * 2048

    metrics, rollout = act([call("ramble")], tools=[ramble], rewards=lambda response: 0.5)
    assert (len(said(rollout)), metrics["unfinished_episodes"], metrics["reward"]) == (1, 4, 0.5)


def test_an_environment_gives_the_prompt_the_turns_and_the_reward(act, tmp_path):
    rows = [{"secret": n} for n in range(10)]
    metrics, rollout = act(
        ["no", "yes"], "Run.eval_every = 1", environment=Game, data=rows, folder=tmp_path
    )
    assert said(rollout) == ["no", f"{rollout['row']['secret']} is not no", "yes"]
    assert (rollout["rewards"], rollout["success"]) == ({"environment": 0.5}, 0)
    assert metrics["tokens"] == 4 * len("no.yes.")
    assert act.result.evaluations[-1]["questions"] == 2  # though every row has the same prompt
    assert act.result.model.evaluate(rows, samples=2)["reward"] == 0.5
    with pytest.raises(InputError, match="was passed its environment in Python"):
        load_model(tmp_path).evaluate(rows)
    with pytest.raises(InputError, match=r"was passed .*environment"):
        act(["no"], data=ROWS, rewards=says_5, folder=tmp_path)


def test_the_last_reply_and_one_that_is_cut_off_still_reach_the_environment(act):
    settings = ("Sampling.max_turns = 2", "Sampling.max_new_tokens = 3")
    assert act(["no", "yes, yes"], *settings, environment=Game)[0]["reward"] == 0.5
    metrics, _ = act(["no"], *settings, environment=Game)
    assert (metrics["reward"], metrics["unfinished_episodes"], metrics["ungraded"]) == (0, 4, 0)


def test_a_config_names_tools_beside_an_environment_and_further_rewards(act, tmp_path):
    (tmp_path / "rows.csv").write_text("secret\n" + "".join(f"{n}\n" for n in range(5)))
    metrics, rollout = act(
        [call("add", a=2), "yes"],
        f"Data.source = '{tmp_path}/rows.csv'",
        f"Data.tools = ['{__name__}:add']",
        f"Data.environment = '{__name__}:Game'",
        f"Data.reward = {{'five': '{__name__}:says_5'}}",
        data=None,
    )
    assert rollout["rewards"] == {"environment": 1, "five": 0}
    assert (rollout["success"], metrics["tool_calls"]) == (1, 4)


@pytest.mark.parametrize(("share", "in_time"), [(0.25, "True"), (0, "False")])
def test_others_decode_while_a_tool_runs_until_too_many_wait(act, share, in_time):
    """The first rollout's tool waits for the others, which need eight more calls to end."""
    decoded = threading.Event()

    def wait() -> bool:
        """Waits."""
        return decoded.wait(10 if share else 0.1)

    def script(turn, number):
        if number:
            decoded.set()
        return "5" if turn or number else call("wait")

    settings = ["Allocation.batch_size = 1", "Allocation.group_size = 8"]
    settings += [f"Sampling.waiting_share = {share}", "Data.reward_workers = 8"]
    _, rollout = act(script, *settings, delay=lambda n: 9 if n else 1, tools=[wait], rewards=says_5)
    assert said(rollout)[1] == in_time


@pytest.mark.parametrize(
    "strategy",
    ["adaroll", "curriculum", "dynamic_sampling", "knapsack", "reinforce_ada", "mopps", "spo"],
)
def test_every_allocator_repeats_exactly_however_long_its_tools_take(act, strategy):
    def run(pause):
        def slow(n: int) -> None:
            """Sleeps."""
            threading.Event().wait(pause * (n % 3))

        act(
            lambda turn, n: call("slow", n=n) if turn <= n % 3 else str(5 + n % 2),
            *(f"Allocation.strategy = {strategy!r}", "Allocation.group_size = 8", "Run.steps = 2"),
            *("Sampling.slots = 5", "Allocation.max_group = 12", "Data.reward_workers = 8"),
            tools=[slow],
            rewards=says_5,
        )
        return untimed(act.result)

    assert (first := run(0)) == run(0.003)
    assert sum(row["tool_calls"] for row in first) > 0


@pytest.mark.parametrize("row", [lambda n: {"idx": n}, lambda n: {"puzzle": Game({"secret": n})}])
def test_rows_that_differ_only_in_an_index_or_an_object_are_different_episodes(act, row):
    game = game_with(__init__=lambda *_: None, step=lambda *_: 1)
    sets = {"data": list(map(row, range(5))), "eval_data": list(map(row, range(5, 8)))}
    act(["5"], "Run.eval_every = 1", environment=game, **sets)
    assert act.result.evaluations[-1]["questions"] == 3


def test_a_step_runs_in_the_main_thread_unless_workers_are_asked_for(act):
    game = game_with(step=lambda *_: threading.current_thread() is threading.main_thread())
    assert act(["5"], environment=game)[0]["reward"] == 1
    assert act(["5"], "Data.reward_workers = 2", environment=game)[0]["reward"] == 0


@pytest.mark.parametrize(("setting", "stalling"), [(None, -2), (-5.0, -5)])
def test_stalling_never_pays_better_than_losing(act, setting, stalling):
    game = game_with(step=lambda _, reply: -2 if reply == "lose" else "again")
    settings = (f"Data.unfinished_reward = {setting}", "Sampling.max_turns = 2")
    metrics, _ = act(lambda _, number: "lose" if number else "stall", *settings, environment=game)
    assert (metrics["unfinished_episodes"], metrics["reward"]) == (2, (stalling - 2) / 2)


def test_a_call_that_is_never_answered_is_no_final_answer(act):
    def ramble(n: int) -> str:
        """Says too much."""
        return "x" * 2048

    rows = [{"question": f"{n}", "answer": "7"} for n in range(5)]
    metrics, _ = act([call("ramble", n=7)], tools=[ramble], data=rows)
    assert (metrics["unfinished_episodes"], metrics["reward"]) == (4, 0)
    assert act(["7"], tools=[ramble], data=rows)[0]["reward"] == 1


def test_a_reward_of_trl_finds_the_calls_where_trl_puts_them(act):
    seen = []

    def of_trl(completions, **_):
        seen.extend(completions)
        return [0] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": str(n)}]} for n in range(5)]
    act([f"Let me see. {call('add', a=2)}", "3"], tools=[add], rewards=of_trl, data=rows)
    made = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]
    assert seen[0] == [
        {"role": "assistant", "content": "Let me see.", "tool_calls": made},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "assistant", "content": "3"},
    ]


@pytest.mark.parametrize("kind", [ValueError, ToolError])
@pytest.mark.usefixtures("unsaved")
def test_only_an_error_that_is_meant_for_the_model_reaches_it_and_the_folder(
    act, kind, tmp_path, caplog
):
    def look_up() -> None:
        """Fails."""
        raise kind("key sk-123")

    rows = [row | {"email": "someone@example.com"} for row in ROWS]
    act([call("look_up"), "5"], tools=[look_up], rewards=says_5, data=rows, folder=tmp_path)
    with without_pictures():
        write_report([str(tmp_path)], tmp_path / "report.html")
    for name in ("training_samples.jsonl", "report.html"):
        assert ("sk-123" in (tmp_path / name).read_text()) == (kind is ToolError)
        assert "example.com" not in (tmp_path / name).read_text()
    assert ("sk-123" in caplog.text) == (kind is ValueError)


@pytest.mark.parametrize(
    ("prompt", "reply", "limit", "reward"),
    [
        ("{question}", "So 42", 9, 1),
        ("{question}", "So 42 and", 5, 0),
        ("{question}", "\\boxed{42} and", 12, 1),
        ("{question} Use \\boxed{}.", "So 42", 9, 0),
        ("{question} Use \\boxed{}.", "\\boxed{42}", 20, 1),
        ("{question}<think>", "Perhaps \\boxed{42}. But", 99, 0),
        ("{question}<think>", "Hm</think>42", 99, 1),
        ("{question} You may use <think> tags.", "42", 99, 1),
        ("{question}", "42!", 9, 0),
        ("{question}", "42k", 9, 0),
    ],
)
def test_the_grader_knows_how_the_prompt_and_the_reply_ended(act, prompt, reply, limit, reward):
    settings = (f"Data.prompt = {prompt!r}", f"Sampling.max_new_tokens = {limit}")
    rows = [{"question": f"{n}", "answer": "42"} for n in range(5)]
    assert act([reply], *settings, data=rows)[0]["reward"] == reward


def test_only_tinys_own_task_is_read_leniently(act):
    question = act(["0"], "Allocation.batch_size = 1", data=None)[1]["prompt"]
    (answer,) = (row["answer"] for _, row in arithmetic_rows() if row["question"] == question)
    assert act([f"{answer}k"], "Allocation.batch_size = 1", data=None)[0]["reward"] == 1


@pytest.mark.parametrize(("kind", "rewards"), [("any", [1, 0]), ("all", [0, 1])])
def test_a_listed_answer_means_any_or_all_as_the_user_says(act, kind, rewards):
    rows = [{"question": f"{n}", "answer": ["Oslo", "Christiania"]} for n in range(5)]
    with pytest.raises(InputError, match="any one of them right, or only all"):
        act(["Oslo"], data=rows)
    replies = ["\\boxed{Christiania}", "\\boxed{Oslo, Christiania}"]
    found = [act([x], f"Data.answer_lists = {kind!r}", data=rows)[0]["reward"] for x in replies]
    assert found == rewards


def test_the_overlong_penalty_is_for_the_longest_reply(act, scripted):
    act(
        ["n" * 149, "yes"],
        "Objective.overlong_tokens = 100",
        environment=Game,
        advantage=lambda rewards, _: rewards,
    )
    assert scripted[-1].rows.advantage.tolist() == [0.5 - 0.5] * 4


def test_a_reply_that_the_environment_starts_is_continued(act, scripted):
    chat = [{"role": "user", "content": "Guess."}, {"role": "assistant", "content": "It is"}]
    act(["yes"], environment=game_with(prompt=lambda _: chat))
    assert scripted[-1].prompts.last_token[0] == Tokenizer.of_bytes().encode_replies(["s"])[0][0]


def test_generate_answers_calls_and_gives_the_last_reply(act, tmp_path):
    act([call("add", a=2), "It is 3"], tools=[add], rewards=says_5, folder=tmp_path)
    assert act.result.model.generate("2+1") == "It is 3"


def game_with(**methods):
    return type("Broken", (Game,), methods)


def untyped(a):
    """Has no types."""


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ({"tools": add}, "must be a list"),
        ({"tools": [add, add]}, "same name"),
        ({"tools": [untyped]}, "a has no type"),
        ({"tools": [says_5]}, "needs a docstring"),
        ({"environment": Game({"secret": 1})}, "must be a class"),
        ({"environment": game_with(step=lambda *_: None)}, "returned None for"),
        ({"environment": game_with(step=lambda *_: 1 / 0)}, "raised ZeroDivisionError.* on data"),
        ({"environment": game_with(prompt=lambda _: str(next(COUNTER)))}, "two different prompts"),
    ],
)
def test_a_mistake_is_named(act, objects, cause):
    with pytest.raises(InputError, match=cause):
        act(["5"], rewards=says_5, **objects)


@pytest.mark.parametrize("success", [0.2, "False", None, float("nan"), [True]])
def test_a_success_that_is_neither_true_nor_false_is_refused(act, success):
    game = game_with(step=lambda *_: {"reward": 0.2, "success": success})
    with pytest.raises(InputError, match="success must be True or False"):
        act(["yes"], environment=game)
