"""A trained model in Python, and its run in the commands. These use the real engine."""

import json
import shutil

import pytest
import torch
import transformers

from adaroll_jax import InputError, evaluate, generate, load_model, train
from tests.cli.commands import adaroll
from tests.models import WORDS, load_reference
from tests.own_rows import ROWS
from tests.quick_runs import quick_config
from tests.scripted import scripted_gradient

SYSTEM = {"role": "system", "content": "9"}


def short(response):
    return len(response) <= 3


def has_digit(response, digits):
    return 0.5 * (str(digits[0]) in response) + digits[0] / 100


@pytest.fixture(scope="module")
def trained(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    changes = ["Data.system_prompt = '9'", "Run.eval_temperature = 0", "Run.steps = 2"]
    changes += ["Sampling.slots = 4"]  # so that every call shares its programs
    config = quick_config(llama_folder, *changes, "Data.success = 'short'")
    objects = {"rewards": {"short": short, "digit": has_digit}, "reward_weights": {"digit": 3}}
    with scripted_gradient():
        return folder, train(config, folder, data=ROWS, **objects)


def test_greedy_replies_are_those_of_transformers_on_the_export(trained, tmp_path):
    model = trained[1].model
    model.export(tmp_path / "model")
    reference = load_reference(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")

    def expected(chat):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = []
        while len(reply) < 5 and not {1, 2} & set(reply):
            reply.append(
                int(reference(torch.tensor([ids + reply])).logits[0, -1, : len(WORDS)].argmax())
            )
        return tokenizer.decode(reply, skip_special_tokens=True)

    texts = [f"{n}*{n + 3}" for n in range(8)]
    own_system = [{"role": "system", "content": "hi"}, {"role": "user", "content": "4"}]
    chats = [*([SYSTEM, {"role": "user", "content": x}] for x in texts), own_system]
    replies = model.generate([*texts, own_system], temperature=0)
    assert replies == list(map(expected, chats))
    assert len(set(replies)) > 1
    assert generate(trained[0], [*texts, own_system], temperature=0) == replies


def test_sampling_follows_its_seed(trained):
    model, prompts = trained[1].model, ["1+1"] * 9
    assert model.generate(prompts) == model.generate(prompts) != model.generate(prompts, seed=1)
    assert len(set(model.generate(prompts))) > 1


def test_one_prompt_gives_one_reply_and_none_gives_none(trained, scripted):
    assert (trained[1].model.generate([]), type(trained[1].model.generate("1+1"))) == ([], str)


def evaluated(folder, *flags):
    given = ["--reward", f"digit={__name__}:has_digit", "--reward", f"{__name__}:short"]
    status, output, errors = adaroll("eval", folder, "--json", *given, *flags)
    assert status == 0, errors
    return json.loads(output)


def test_python_and_the_command_repeat_the_runs_own_evaluation(trained):
    folder, result = trained
    rows = list(map(json.loads, (folder / "held_out.jsonl").read_text().splitlines()))
    names = ["pass@1", "reward", "rewards/digit", "questions"]
    logged = [pytest.approx(result.evaluations[-1][name]) for name in names]
    from_python = result.model.evaluate(rows)
    assert [from_python[name] for name in names] == logged
    assert logged[2] != 0

    from_command = evaluated(folder, "--samples", 1, "--temperature", 0)
    assert [from_command[name] for name in names] == logged


def test_the_command_is_greedy_where_the_runs_own_evaluation_was(trained):
    folder, result = trained
    greedy = evaluated(folder, "--samples", 8)
    assert greedy["pass@1"] == pytest.approx(greedy["pass@8"])
    assert greedy["reward"] == pytest.approx(result.evaluations[-1]["reward"])
    sampled = evaluated(folder, "--samples", 8, "--temperature", 1)
    assert sampled["pass@1"] < sampled["pass@8"]


def test_evaluate_takes_other_rewards_and_samples(trained, scripted):
    figures = trained[1].model.evaluate(ROWS[:4], rewards=lambda n: n / 3, samples=4, temperature=1)
    assert (figures["pass@1"], figures["pass@4"], figures["reward"]) == (
        0.25,
        0.25,
        pytest.approx(0.5),
    )


def test_a_run_opens_without_its_code_and_asks_for_rewards_only_to_score(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    assert adaroll("report", folder, "--out", tmp_path / "report.html")[0] == 0
    assert "Reward against rollouts" in (tmp_path / "report.html").read_text()
    assert adaroll("export", folder, "--out", tmp_path / "model")[0] == 0

    status, _, errors = adaroll("eval", folder, "--data", "arithmetic", "--samples", 1)
    assert (status, "(short, digit)" in errors, "--reward NAME=" in errors) == (2, True, True)
    with pytest.raises(InputError, match="as rewards="):
        evaluate(folder, ROWS)
    status, _, errors = adaroll("train", folder / "config.gin", "--workdir", folder)
    assert (status, "passed" in errors) == (2, True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.generate([3]), "prompt 1 must be text"),
        (lambda model: model.generate(["1", ""]), "prompt 2 must end with text"),
        (lambda model: model.generate("1", temperature=-1), "must be above 0"),
        (lambda model: model.generate("1", max_new_tokens=10**6), "positions"),
        (lambda model: model.evaluate(ROWS, samples=0), "samples must be from 1"),
        (lambda model: load_model(model._run.path, step="best"), "needs Run.keep_best"),
    ],
)
def test_a_mistake_is_named(trained, call, cause):
    with pytest.raises(InputError, match=cause):
        call(trained[1].model)


def test_the_plot_draws_both_logs(trained):
    from matplotlib.figure import Figure

    result = trained[1]
    training, held_out = result.plot("rewards/digit", Figure().subplots()).lines
    assert list(training.get_ydata()) == [row["rewards/digit"] for row in result.metrics]
    assert list(held_out.get_xdata()) == [0, 2]
