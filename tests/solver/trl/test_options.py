"""TRL's options: those that work, and those that are refused."""

import datasets
import pytest
import torch
import trl
from trl.generation.vllm_generation import VLLMGeneration

from adaroll_trl import waves
from tests.solver.trl import runs
from tests.solver.trl.runs import logged, make, right, short, streamed, train
from tests.test_docs import blocks

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

each_strategy = pytest.mark.parametrize("strategy", ["until_solved", "curriculum", "adaroll"])


@pytest.mark.parametrize("strategy", [None, "until_solved", "curriculum", "adaroll"])
def test_epochs_and_evaluation_spend_what_trl_would(llama_folder, tmp_path, strategy):
    config = {
        "max_steps": -1,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 10,
        "steps_per_generation": 2,
        "eval_strategy": "epoch",
        "per_device_eval_batch_size": 8,
        "log_completions": True,
        "num_completions_to_print": 1,
    }
    held_out = datasets.Dataset.from_list(runs.ROWS[:2])
    trainer = train(llama_folder, tmp_path, strategy, config=config, eval_dataset=held_out)
    record = trainer.record
    assert [len(record.rollouts(step)) for step in range(9)] == [20, 0] * 4 + [8]
    assert record.sizes(8) == {0: 4, 1: 4}
    assert logged(trainer, "eval_reward") == [runs.rewards_of(right, record.rollouts(8)).mean()]


def test_the_docs_snippet_trains(llama_folder, tmp_path):
    settings = {"max_completion_length": 1, "max_steps": 3}  # the first two have equal groups
    theirs = make(llama_folder, tmp_path, None, config=settings)
    theirs.args.reward_weights = None
    script = {"model": str(llama_folder), "reward_funcs": [right]}
    script |= {"args": theirs.args, "train_dataset": theirs.train_dataset}
    exec(*blocks("docs/trl.md", "py"), script)
    assert logged(script["trainer"], "adaroll/questions")[-1] > 4


def test_adaroll_reads_a_stream(llama_folder, tmp_path):
    ours, theirs = (train(llama_folder, tmp_path, x, rows=streamed()) for x in ("adaroll", None))
    assert ours.record.sizes(1).keys() == theirs.record.sizes(1).keys()
    assert ours.record.sizes(1).total() == 16


class EchoServer:
    """Stands in for the client of a vLLM server. An answer repeats its prompt."""

    def generate(self, prompts, n, **_):
        answers = [[*prompt[1:], runs.END] for prompt in prompts for _ in range(n)]
        logprobs = [[[-3.0]] * len(answer) for answer in answers]
        return {"prompt_ids": prompts, "completion_ids": answers, "logprobs": logprobs}


@pytest.fixture
def vllm_server(monkeypatch):
    """TRL's own code for a server runs. Only the connection and the sending of weights do not."""
    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda _: None)
    monkeypatch.setattr(VLLMGeneration, "sync_weights", lambda _: None)
    monkeypatch.setattr(VLLMGeneration, "vllm_client", EchoServer(), raising=False)
    return {"use_vllm": True, "vllm_mode": "server", "vllm_importance_sampling_correction": False}


@each_strategy
def test_a_vllm_server_answers_each_rollouts_own_prompt(
    llama_folder, tmp_path, strategy, vllm_server
):
    trainer = train(llama_folder, tmp_path, strategy, config=vllm_server)
    rollouts = trainer.record.rollouts(1)
    assert len(rollouts) == 16
    for _, prompt, tokens in rollouts:
        assert trainer.processing_class.decode(tokens[:-1]) == prompt


def test_a_seed_for_each_vllm_request_is_refused(llama_folder, tmp_path, vllm_server, caplog):
    config = vllm_server | {"generation_kwargs": {"seed": 0}}
    with pytest.raises(ValueError, match="Remove 'seed'"):
        make(llama_folder, tmp_path, "adaroll", config=config)
    trainer = train(llama_folder, tmp_path, "auto", config=config)
    assert "Remove 'seed'" in caplog.text
    assert logged(trainer, "adaroll/largest_group") == [4, 4]


@each_strategy
def test_a_rollout_func_with_its_own_group_size_is_refused(llama_folder, tmp_path, strategy):
    def in_fours(prompts, trainer):
        return runs.scripted()([x for x in prompts[::4] for _ in range(4)], trainer)

    trainer = make(llama_folder, tmp_path, strategy, rollout_func=in_fours)
    with pytest.raises(ValueError, match="one completion for each prompt"):
        trainer.train()


@pytest.mark.parametrize(
    ("strategy", "arguments", "cause"),
    [
        ("curiculum", {}, "Did you mean 'curriculum'"),
        ("adaroll", {"success": "rihgt"}, "Did you mean 'right'"),
        ("adaroll", {"success": "right", "rewards": [right, right]}, "several rewards are named"),
        ("adaroll", {"strategy_kwargs": {"focus": 1}}, "strategy_kwargs for 'adaroll'"),
        ("adaroll", {"strategy_kwargs": {"waves": 0}}, "waves must be"),
        ("adaroll", {"strategy_kwargs": {"min_group": 0}}, "min_group must be"),
        ("adaroll", {"strategy_kwargs": {"max_group": 3}}, "raise max_group"),
        ("adaroll", {"strategy_kwargs": {"prior": [(1, 1), (1, 2)] * 2}}, "for all questions"),
        ("adaroll", {"rows": None}, "train_dataset is needed"),
        (runs.DEFAULT, {"strategy_kwargs": {"focus": 3}}, 'Add strategy="curriculum"'),
        ("auto", {"strategy_kwargs": {"give_up_after": 2}}, "strategy_kwargs for 'auto'"),
        ("until_solved", {"rows": streamed()}, "not an IterableDataset"),
        ("until_solved", {"config": {"scale_rewards": "batch"}}, "scale_rewards='batch'"),
        ("until_solved", {"config": {"shuffle_dataset": False}}, "shuffle_dataset=False"),
        ("curriculum", {"rows": streamed()}, "not an IterableDataset"),
        ("curriculum", {"config": {"scale_rewards": "batch"}}, "scale_rewards='batch'"),
        (
            "curriculum",
            {"config": {"multi_objective_aggregation": "normalize_then_sum"}},
            "normalize_then_sum",
        ),
    ],
)
def test_what_would_be_wrong_is_refused(llama_folder, tmp_path, strategy, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        make(llama_folder, tmp_path, strategy, **arguments)


def test_waves_with_images_are_refused():
    wave = waves.Wave([0], [[1.0]], [True], {"pixel_values": torch.zeros(3, 2)}, {})
    with pytest.raises(ValueError, match="pixel_values"):
        waves.join([wave, wave], pad_token_id=0)


@pytest.mark.parametrize(
    ("rewards", "config", "warning"),
    [
        ([right], {}, None),
        ([right], {"scale_rewards": trl.GRPOConfig.scale_rewards}, "not divided"),
        ([right], {"shuffle_dataset": False}, "its own order"),
        ([lambda **x: [-r for r in short(**x)], right], {}, "one side of 1"),
    ],
)
def test_a_surprise_gets_one_warning(llama_folder, tmp_path, caplog, rewards, config, warning):
    train(llama_folder, tmp_path, "curriculum", rewards, {"scale_rewards": "none"} | config)
    said = [x.getMessage() for x in caplog.records if x.name.startswith("adaroll_trl")]
    assert [warning in x for x in said] == [True] if warning else not said


def test_success_is_not_guessed_among_several_rewards(llama_folder, tmp_path):
    with pytest.raises(ValueError, match=r"short, right.*Name one in success="):
        train(llama_folder, tmp_path, "curriculum", [short, right], success=None)
