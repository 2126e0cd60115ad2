"""What `AdaRollTrainer` trains on, against `GRPOTrainer` and against a plain torch loop."""

import numpy as np
import peft
import pytest

from adaroll_solver import Curriculum, Utility, solve_policy
from tests.solver.trl import runs
from tests.solver.trl.runs import assert_same_gradient, logged, patchy, right, short, train

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

EQUAL = {"min_group": 4, "max_group": 4}
ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
SEVERAL = {"rewards": (right, short, patchy)}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}


def assert_same_run(ours, theirs):
    apart = {"step_time"}
    if (
        theirs.multi_objective_aggregation != "sum_then_normalize"
        or theirs.scale_rewards == "batch"
    ):
        apart.add("frac_reward_zero_std")  # TRL's is then of the whole batch, and ours of groups
    assert_same_gradient(ours.record.gradients, theirs.record.gradients)
    for found, expected in zip(ours.state.log_history[:-1], theirs.state.log_history, strict=False):
        figures = {name: x for name, x in expected.items() if x is not None and name not in apart}
        assert {name: found[name] for name in figures} == pytest.approx(figures, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({}, {}),
        (ACCUMULATED | {"loss_type": "grpo", "reward_weights": [1, 0.5, 2]}, SEVERAL),
        ({"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.1}, {"rewards": [patchy]}),
        ({"scale_rewards": "batch", "num_iterations": 2, "max_steps": 3}, SEVERAL),
        ({"multi_objective_aggregation": "normalize_then_sum"}, SEVERAL),
    ],
)
def test_equal_groups_train_as_grpo_trainer_does(llama_folder, tmp_path, config, arguments):
    ours = train(
        llama_folder, tmp_path, "adaroll", config=config, strategy_kwargs=EQUAL, **arguments
    )
    theirs = train(llama_folder, tmp_path, None, config=config, **arguments)
    assert ours.record.waves == theirs.record.waves
    assert_same_run(ours, theirs)


def test_equal_groups_train_adapters_as_grpo_trainer_does(llama_folder, tmp_path):
    ours, theirs = (
        train(*place, config={"beta": 0.1}, peft_config=peft.LoraConfig(**LORA), **arguments)
        for place, arguments in [
            ((llama_folder, tmp_path, "adaroll"), {"strategy_kwargs": EQUAL}),
            ((llama_folder, tmp_path, None), {}),
        ]
    )
    assert len(ours.record.gradients[0]) == 2 * 2 * (32 + 32 + 32 + 16)
    assert_same_run(ours, theirs)


def test_waves_of_unlike_widths_join_into_grpo_trainers_batch(llama_folder, tmp_path):
    indifferent = {"utility": Utility(lambda s, f: 0 * s), "waves": 6}  # ties make groups equal
    config = {"beta": 0.1, "num_iterations": 2, "max_steps": 4, "mask_truncated_completions": True}
    ours, theirs = (
        train(
            llama_folder, tmp_path, name, [right, short], config, rollout_func=runs.scripted(), **x
        )
        for name, x in [("adaroll", {"strategy_kwargs": indifferent}), (None, {})]
    )
    assert list(map(len, ours.record.waves[0])) == [3, 3, 3, 3, 3, 1]
    assert_same_run(ours, theirs)


def test_adaroll_follows_the_policy_on_trls_questions_and_has_the_plain_gradient(
    llama_folder, tmp_path
):
    config = ACCUMULATED | {"max_steps": 1, "reward_weights": [0.5, 1]}
    trainer = train(llama_folder, tmp_path, "adaroll", [short, right], config, success="right")
    questions = list(train(llama_folder, tmp_path, None, [short, right], config).record.sizes(0))

    policy, (successes, failures) = solve_policy(4, 16, method="index"), np.zeros((2, 4), int)
    for wave in trainer.record.waves[0]:
        groups = [questions.index(rollout.number) for rollout in wave]
        assert groups == sorted(policy.choose(successes, failures, count=4))
        won = runs.rewards_of(right, wave).astype(int)
        np.add.at(successes, groups, won)
        np.add.at(failures, groups, 1 - won)
    sizes = successes + failures
    assert (sizes.sum(), logged(trainer, "adaroll/questions")) == (16, [4])
    assert logged(trainer, "adaroll/largest_group") == [sizes.max()] > [4]

    rollouts = trainer.record.rollouts(0)
    rewards = runs.rewards_of(right, rollouts) + 0.5 * runs.rewards_of(short, rollouts)
    advantages = runs.grpo_advantages(rollouts, rewards)
    expected = runs.plain_gradient(llama_folder, rollouts, advantages)
    assert_same_gradient(trainer.record.gradients[0], expected)
    np.testing.assert_allclose(trainer._logs["advantages"], advantages, atol=1e-5)


def test_the_curriculum_is_the_one_without_a_trainer_and_has_the_plain_gradient(
    llama_folder, tmp_path
):
    config = ACCUMULATED | {"max_steps": 4, "learning_rate": 0, "seed": 5}
    trainer = train(
        llama_folder, tmp_path, "curriculum", config=config, strategy_kwargs={"focus": 2}
    )
    alone = Curriculum(len(runs.ROWS), budget=16, seed=5, focus=2)
    for step in range(4):
        rollouts = trainer.record.rollouts(step)
        batch = alone.step(lambda _, x=rollouts: runs.rewards_of(right, x))
        assert [rollout.number for rollout in rollouts] == batch.questions.tolist()
        assert logged(trainer, "adaroll/questions")[step] == len(set(batch.questions))
    expected = runs.plain_gradient(llama_folder, rollouts, batch.advantages)
    assert_same_gradient(trainer.record.gradients[-1], expected)
    np.testing.assert_allclose(trainer.pass_rates, alone.pass_rates)


def test_the_curriculums_baseline_follows_the_weighted_reward_and_its_beliefs_the_success(
    llama_folder, tmp_path
):
    def ten(prompts, **_):
        return [10] * len(prompts)

    config = {"max_steps": 12, "learning_rate": 0, "reward_weights": [0.5, 1]}
    trainer = train(
        llama_folder,
        tmp_path,
        "curriculum",
        [ten, right],
        config,
        success="right",
        strategy_kwargs={"focus": 2},  # which leaves the advantages unweighted
        peft_config=peft.LoraConfig(**LORA),
    )
    assert min(logged(trainer, "reward")) >= 5
    assert 0 < np.abs(trainer._logs["advantages"]).max() < 1.5
    assert trainer.pass_rates[::3].mean() < 0.2 < trainer.pass_rates[1::3].mean()


@pytest.mark.parametrize("strategy", ["curriculum", "adaroll"])
def test_only_a_rollout_that_no_function_graded_is_left_out(llama_folder, tmp_path, strategy):
    def on_odd(completion_ids, **_):
        return [ids[0] % 4 // 2 if ids[0] % 2 else None for ids in completion_ids]

    config = {"max_steps": 1, "per_device_train_batch_size": 32, "scale_rewards": "none"}
    trainer = train(llama_folder, tmp_path, strategy, [on_odd, patchy], config)
    first = np.array([rollout.tokens[0] for rollout in trainer.record.rollouts(0)])
    advantages = np.array(trainer._logs["advantages"])
    assert (first % 6 == 0).any()
    assert not advantages[first % 6 == 0].any()
    assert advantages[(first % 2 == 0) & (first % 3 > 0)].any()
