"""An engine of one's own, which defines only `load`, `submit` and `step`, passed to `train`."""

import jax
import numpy as np
import pytest

from adaroll_jax import Completion, Engine, InputError, load_config, train
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.sampling.paged.engine import PagedEngine
from tests.data.templates import tokenizers_for
from tests.episodes.test_rules import ROWS, SETTINGS, Game, add, call, says_5
from tests.quick_runs import untimed
from tests.scripted import scripted_gradient

BYTES = Tokenizer.of_bytes()


class Fake(Engine):
    """`script(turn, number)` writes each reply. A step ends the oldest job."""

    def __init__(self, script, tokenizer=BYTES):
        self.script, self.tokenizer, self.jobs = script, tokenizer, []

    def load(self, params):
        self.params, self.running = jax.device_get(params), []

    def submit(self, jobs):
        self.running += jobs
        self.jobs += jobs

    def step(self):
        job = self.running.pop(0)
        *_, number, turn = job.seed
        (tokens,) = self.tokenizer.encode_replies([self.script(turn, number)])
        tokens = tokens[: job.max_tokens]
        return [Completion(job, tokens, [-1.0 - at for at in range(len(tokens))])]


def saying(*replies):
    return Fake(lambda turn, _: replies[turn])


@pytest.fixture
def run(unsaved, tmp_path_factory):
    """Gives the result, and the last step's rollouts."""

    def run(engine, *settings, **objects):
        config, steps = load_config("tiny", [*SETTINGS, *settings]), []
        objects = {"data": ROWS, "engine": engine, "callbacks": [steps.append]} | objects
        return train(config, tmp_path_factory.mktemp("run"), **objects), steps[-1].rollouts

    return run


@pytest.fixture
def learnt():
    with scripted_gradient() as batches:
        yield batches


def first_row(batch):
    """The text that is learnt, and all the text after the prompt."""
    tokens, mask = batch.rows.tokens[0], batch.rows.mask[0]
    end = np.flatnonzero(mask)[-1] + 1
    return BYTES.backend.decode(tokens[mask], False), BYTES.backend.decode(tokens[:end], False)


def test_a_plain_task_is_trained_on_and_evaluated(run, learnt):
    engine = Fake(lambda _, number: "5" if number % 2 else "66")
    result, rollouts = run(engine, "Run.eval_every = 1", rewards=says_5)
    assert [(x["response"], x["reward"]) for x in rollouts] == [("66", 0), ("5", 1)] * 2
    assert first_row(learnt[-1]) == ("66<|end|>", "66<|end|>")
    assert np.sign(learnt[-1].rows.advantage).tolist() == [-1, 1] * 2
    assert learnt[-1].rows.sampled_logprobs[0, :4].tolist() == [-1, -2, -3, 0]
    assert result.evaluations[-1]["pass@1"] == 0.5


def test_tools_are_answered_and_only_the_replies_are_learnt(run, learnt):
    engine = saying(asks := call("add", a=4), "5")
    result, _ = run(engine, tools=[add], rewards=says_5, advantage=lambda rewards, _: rewards)
    assert (result.metrics[0]["tool_calls"], result.metrics[0]["reward"]) == (4, 1)
    own, whole = first_row(learnt[-1])
    assert own == f"{asks}<|end|>5<|end|>"
    assert "<tool_response>5</tool_response>" in whole
    first, second = (job for job in engine.jobs if job.seed[3:5] == (0, 0))
    assert BYTES.backend.decode(second.tokens[len(first.tokens) :], False) + "5<|end|>" == whole


def test_an_environment_gives_its_turns_and_its_reward(run, learnt):
    _, rollouts = run(saying("no", "yes"), environment=Game, advantage=lambda rewards, _: rewards)
    assert [x["reward"] for x in rollouts] == [0.5] * 4
    hint = f"{rollouts[0]['row']['secret']} is not no"
    assert first_row(learnt[-1]) == ("no<|end|>yes<|end|>", f"no<|end|>\n\n{hint}yes<|end|>")


@pytest.mark.parametrize("limit", [6, 200])
def test_a_reply_is_cut_at_a_stop_string_that_the_engine_ignores(run, learnt, limit):
    engine = Fake(lambda _, number: f"{number}!! and on")
    settings = ("Sampling.stop = ['!!']", f"Sampling.max_new_tokens = {limit}")
    result, rollouts = run(engine, *settings, rewards=lambda response: response == "1!!")
    assert [x["response"] for x in rollouts] == ["0!!", "1!!"] * 2
    assert first_row(learnt[-1]) == ("0!!", "0!!")
    assert learnt[-1].rows.sampled_logprobs[0, :4].tolist() == [-1, -2, -3, 0]
    assert (result.metrics[0]["tokens"], result.metrics[0]["cut_off"]) == (12, 0)


@pytest.mark.usefixtures("learnt")
def test_occupancy_is_logged_only_if_the_engine_counts_its_slot_steps(run):
    engine = saying("5")
    assert "occupancy" not in run(engine, rewards=says_5)[0].metrics[0]
    engine.slot_steps = 32
    assert run(engine, rewards=says_5)[0].metrics[0]["occupancy"] == 4 * 2 / 32


def test_dr_grpo_divides_by_the_limit_on_new_tokens(run, learnt):
    engine = Fake(lambda _, number: "5" if number else "666")
    run(engine, "Objective.name = 'dr_grpo'", rewards=says_5)
    rows = learnt[-1].rows
    np.testing.assert_allclose(rows.weight, rows.mask / (4 * 200), rtol=1e-6)


def test_dr_grpo_learns_the_same_weights_from_the_same_replies_under_any_engine(run, monkeypatch):
    """The fake repeats the built-in engine's replies, one a step and the last first."""
    replies, loaded = {}, []
    step, load = PagedEngine.step, PagedEngine.load

    def noted_step(self):
        completions = step(self)
        replies.update((x.job.seed, x) for x in completions)
        return completions

    def noted_load(self, params):
        loaded.append(jax.device_get(params))
        load(self, params)

    class Replay(Fake):
        def step(self):
            return [replies[self.running.pop().seed]]

    monkeypatch.setattr(PagedEngine, "step", noted_step)
    monkeypatch.setattr(PagedEngine, "load", noted_load)
    settings = ("Objective.name = 'dr_grpo'", "Sampling.max_new_tokens = 6", "Run.steps = 2")
    settings += ("Sampling.stop = " + repr(list("abcdefghijklmnopqrstuvwxyz")),)
    replay, logs = Replay(None), []
    for engine in (None, replay):
        result, _ = run(engine, *settings, rewards=lambda response: len(response.encode()))
        logs.append([row | {"occupancy": None} for row in untimed(result)])
    assert len({len(x.tokens) for x in replies.values()}) > 1
    assert logs[0] == logs[1]
    assert logs[0][0]["grad_norm"] > 0
    jax.tree.map(np.testing.assert_array_equal, replay.params, loaded[-1])


STOP = BYTES.stop_ids[0]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: [x._replace(tokens=[], logprobs=[])], "from 1 to 200 tokens"),
        (lambda x: [x._replace(tokens=[7] * 201, logprobs=[0] * 201)], "from 1 to 200 tokens"),
        (lambda x: [x._replace(tokens="5")], "from 1 to 200 tokens"),
        (lambda x: [x._replace(tokens=[7.5, STOP])], "integers from 0 to 256"),
        (lambda x: [x._replace(tokens=[-1, STOP])], "integers from 0 to 256"),
        (lambda x: [x._replace(tokens=[257, STOP])], "integers from 0 to 256"),
        (lambda x: [x._replace(tokens=[STOP, 0])], "no token after a stop token"),
        (lambda x: [x._replace(tokens=[7, 7])], "the stop token of a reply of under 200"),
        (lambda x: [x._replace(logprobs=None)], "a log-probability for each"),
        (lambda x: [x._replace(logprobs=[0.0])], "a log-probability for each"),
        (lambda x: [x._replace(routes=[1])], "a route for each"),
        (lambda x: [x._replace(job=0)], "No running job is 0"),
        (lambda x: [x, x], "each job that it is given once"),
        (lambda x: [tuple(x)], "a list of Completion"),
        (lambda x: None, "a list of Completion, not None"),
    ],
)
@pytest.mark.usefixtures("learnt")
def test_a_malformed_completion_is_refused(run, spoil, cause):
    class Spoilt(Fake):
        def step(self):
            return spoil(*super().step())

    with pytest.raises(InputError, match=cause):
        run(Spoilt(lambda *_: "5"), rewards=says_5)


@pytest.mark.parametrize(
    ("engine", "cause"),
    [("vllm", "subclass of Engine"), (type("Full", (Engine,), {"capacity": 0})(), "at least 1")],
)
def test_what_is_no_engine_is_refused(run, engine, cause):
    with pytest.raises(InputError, match=cause):
        run(engine, rewards=says_5)


@pytest.mark.usefixtures("learnt")
def test_a_rows_template_variables_apply_to_its_later_turns(run, monkeypatch):
    ours, theirs = tokenizers_for("qwen3")
    monkeypatch.setattr(Tokenizer, "of_bytes", lambda: ours)
    rows = [
        {"prompt": [{"role": "user", "content": f"Q{n}"}], "chat_template_kwargs": variables}
        for n, variables in enumerate([{"enable_thinking": False}, {"enable_thinking": True}])
    ]
    engine = Fake(lambda turn, _: "5" if turn else call("add", a=4), ours)
    held_out = [{"prompt": [{"role": "user", "content": "Other"}]}]
    run(engine, data=rows, eval_data=held_out, tools=[add], rewards=says_5)
    later = [ours.backend.decode(job.tokens, False) for job in engine.jobs if job.seed[5]]
    for row in rows:
        variables = {"tokenize": False, "add_generation_prompt": True} | row["chat_template_kwargs"]
        prompt = theirs.apply_chat_template(row["prompt"], **variables)
        own = [text for text in later if row["prompt"][0]["content"] in text]
        assert [x.rpartition("<|im_start|>")[2] for x in own] == [
            prompt.rpartition("<|im_start|>")[2]
        ] * 2


def test_an_engine_that_adds_to_its_jobs_tokens_changes_no_prompt(run, learnt):
    class Appending(Fake):
        def step(self):
            (completion,) = super().step()
            completion.job.tokens.extend(completion.tokens)
            return [completion]

    for kind in (Fake, Appending):
        run(kind(lambda *_: "5"), rewards=says_5)
    np.testing.assert_equal(*(tuple(learnt[at].prompts) for at in (len(learnt) // 2 - 1, -1)))


def test_a_surrogate_that_expects_an_advantage_for_each_token_gets_baselines_so_too(run, learnt):
    engine, curriculum = saying("5"), "Allocation.strategy = 'curriculum'"
    run(engine, curriculum, rewards=says_5)
    usual = learnt[-1].rows
    run(engine, curriculum, rewards=says_5, advantage=lambda rewards, groups, mask: 9.0 * mask)
    assert usual.advantage.any()
    np.testing.assert_array_equal(learnt[-1].rows.advantage, usual.advantage[:, None] * usual.mask)
