"""A change to any setting shows in what a run does, or is refused.

Each is looked for in the cheapest place that it reaches, since a whole run compiles for seconds.
"""

import contextlib
import copy
import functools
import json
import operator
import re
import subprocess
import sys
import threading
import time
from unittest import mock

import jax
import numpy as np
import pytest

from adaroll_jax import Config, InputError, Mesh, train
from adaroll_jax.base.progress import Progress
from adaroll_jax.grpo.experience import Minibatch
from adaroll_jax.grpo.update import Learnt
from adaroll_jax.model.known_shapes import TINY_ARCHITECTURE
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.training.trainer import Trainer
from tests.episodes.actor import Actor
from tests.model.test_accelerators import FakeDevice
from tests.models import write_model
from tests.quick_runs import compared, quick_config, untimed, without_checkpoints
from tests.scripted import ScriptedEngine, scripted_engine, scripted_gradient, scripting
from tests.solver.allocation.waves import InOrder, play
from tests.training.test_trainer import take_step


def prompts(config, _):
    return Trainer(config).rows_fingerprint()


def group_sizes(config, _):
    """Over several visits to the same questions, whose outcomes are drawn without a model."""
    allocator, rng, sizes = config.allocation.allocator(), np.random.default_rng(0), []
    state, questions = None, InOrder(config.allocation.batch_size)

    def outcome(question, _):
        return rng.random() < [0.03, 0.2, 0.5, 0.97][question % 4]

    for step in range(1, 7):
        tally, _, state, _ = play(allocator, questions, outcome, state, step)
        sizes.append(tally.sizes.tolist())
    return sizes


def algebra(config, _):
    rewards = Trainer(config).rewards
    with (
        contextlib.closing(rewards),
        mock.patch("subprocess.Popen", wraps=subprocess.Popen) as started,
    ):
        compare = functools.partial(compared, rewards.by_name["maths"])
        pending = [compare(rf"\boxed{{(x+{n})^2}}", f"x^2+{2 * n}x+{n * n}") for n in (1, 2)]
        return [x.wait()[:2] for x in pending], started.call_count


def unmarked_answer(config, _):
    with contextlib.closing(Trainer(config).rewards) as rewards:
        return compared(rewards.by_name["maths"], "So 7.", "7").wait()[:2]


def in_main_thread(response):
    return threading.current_thread() is threading.main_thread()


def hangs_on_a_7(response):
    return time.sleep(0.3 * response.startswith("7")) or 1


def stop(step):
    step.stop()


def stepped(config, stand_in=None):
    """`stand_in(update, learner, minibatch)` takes the place of learning."""
    trainer = Trainer(config)

    def learn(learner, experience):
        batch = Minibatch.pad(experience.minibatches[0], experience.shapes)
        stand_in(trainer.update, learner, batch)
        return Learnt(learner, {}, None)

    if stand_in:
        trainer.update.learn = learn
    return take_step(trainer, trainer.initial_state(Progress()))


def rollouts(config, _):
    seen = []
    _, metrics, _ = stepped(config, lambda _, learner, batch: seen.append(batch.rows))
    return (
        seen[0].sampled_logprobs.tolist(),
        seen[0].advantage.tolist(),
        metrics["occupancy"],
        metrics["reward"],
        seen[0].weight.tolist(),
    )


def decode_calls(config, path):
    with mock.patch.object(
        PagedEngine, "step", autospec=True, side_effect=PagedEngine.step
    ) as step:
        rollouts(config.replace({"Sampling.max_new_tokens": 4}), path)
    return step.call_count


@scripted_engine()
def scripted_rollouts(config, path):
    return rollouts(config, path)


@scripted_engine()
def arithmetic(config, _):
    """The update's programs and their inputs, traced and not compiled."""
    seen = []

    def trace(update, learner, batch):
        gradient = copy.copy(update.gradient)

        def add_bundle(totals, *others):
            if not seen:
                seen.append(str(update.gradient.add_bundle.trace(totals, *others).jaxpr))
            seen.append([x.tolist() for x in jax.tree.leaves(others[3:5])])
            return totals

        gradient.add_bundle = add_bundle
        if learner.reference:
            batch = batch.having(reference_logprobs=batch.rows.old_logprobs)
        gradient(learner.params, learner.frozen, batch)

    stepped(config, trace)
    return [re.sub("0x[0-9a-f]+", "", str(x)) for x in seen]


def weights(config, _):
    return [x.tolist() for x in jax.tree.leaves(stepped(config)[0].learner.params)]


def first_weights(config, _):
    params = Trainer(config).initial_state(Progress()).learner.params
    return [x.tolist() for x in jax.tree.leaves(params)]


@scripting()
def folder(config, path):
    with mock.patch.dict(sys.modules, wandb=mock.MagicMock(__spec__=mock.sentinel.spec)):
        result = train(config, path)
    return untimed(result), sorted(x.name for x in [*path.iterdir(), *path.glob("checkpoints/*")])


def ungraded(response):
    return None


@scripting()
def branching(config, path):
    with scripting():
        try:
            train(config.replace({"Run.start_from": None, "Run.start_step": None}), "parent")
            return train(config, path).metrics
        except InputError as error:
            return str(error)


@scripted_gradient()
def sampling_weights(config, path):
    """A number that tells apart the weights from which each step is sampled."""
    seen = []

    class Watching(ScriptedEngine):
        def load(self, params):
            seen.append(float(params["final_norm"]["scale"][0]))
            super().load(params)

    with without_checkpoints():
        train(config, path, engine=Watching(8))
    return seen


def failure(config, path):
    with pytest.raises(InputError, match="cannot learn") as error:
        train(config, path)
    return str(error.value)


def refusal(config, _):
    try:
        Trainer(config)
    except InputError as error:
        return str(error)


def on_a_gpu(config, _):
    gpu = FakeDevice(0, "gpu", "NVIDIA H100", 0)
    return Network(TINY_ARCHITECTURE, config.model, make_mesh(Mesh(), [gpu]), 1).compiler_options


class Endless:
    def __init__(self, row):
        self.prompt = lambda: row["question"] + "+0"

    def step(self, reply):
        return "hi"


class Slow(Endless):
    def step(self, reply):
        return time.sleep(0.2) or 1


def episodes(config, _):
    def make(_, sizes):
        return Actor(lambda *_: "1", trainer_model.tokenizer, sizes, lambda n: n + 1)

    trainer_model = Trainer(config).model
    with mock.patch("adaroll_jax.sampling.sampler.PagedEngine", make):
        metrics = stepped(config, lambda *_: None)[1]
    return metrics["turns"], metrics["reward"], metrics["ungraded"], metrics["occupancy"]


def distilled(config, _):
    return Trainer(config).teacher.distillation.weight


def agent(config, _):
    return list(Trainer(config).rewards.by_name)


TOOL = "Data.tools = ['tests.episodes.test_rules:add']"
GAME = f"Data.environment = '{__name__}:Endless'"
FILE = "Data.source = 'rows.jsonl'"
FEW = ("Allocation.batch_size = 1", "Allocation.group_size = 2")
SMALL = "Allocation.max_group = 12"
TWO = (
    f"Data.reward = {{'a': 'tests.quick_runs:by_chance', 'b': '{__name__}:in_main_thread'}}",
    "Data.success = 'a'",
)
DECAYING = ("Optimizer.schedule = 'cosine'", "Optimizer.updates = 2")
WARM = "WarmStart.steps = 3"
# (where it shows, the change, and any settings that it needs on both sides)
CHANGES = [
    (prompts, FILE),
    (prompts, "Data.eval_source = 'rows.jsonl'"),
    (prompts, "Data.eval_size = 6"),
    (prompts, "Data.prompt = '{question}+'"),
    (prompts, "Data.chat = False"),
    (prompts, "Data.control_tokens = True", "Data.source = 'odd.csv'"),
    (prompts, "Data.encoding = 'cp1252'", "Data.source = 'odd.csv'"),
    (prompts, "Data.system_prompt = 'hi'"),
    (prompts, "Data.chat_template_kwargs = {'bos_token': 'hi '}"),
    (prompts, "Data.max_prompt_tokens = 9", "Data.eval_size = 30"),
    (
        prompts,
        "Data.answer_lists = 'any'",
        "Data.source = 'lists.jsonl'",
        "Data.answer_lists = 'all'",
    ),
    (prompts, "Data.ignore_columns = ['context']", "Data.source = 'more.csv'"),
    (prompts, "Data.as_written = True", "Data.source = 'more.csv'"),
    (prompts, "Data.question_column = 'other'", FILE),
    (prompts, "Data.answer_column = 'other'", FILE),
    (algebra, "Data.grading_seconds = 1e-6", "Data.reward = None"),
    (algebra, "Data.grading_workers = 1", "Data.reward = None"),
    (unmarked_answer, "Data.strict_grading = True", "Data.reward = None"),
    (group_sizes, "Allocation.strategy = 'knapsack'"),
    (group_sizes, "Allocation.batch_size = 5"),
    (group_sizes, "Allocation.group_size = 6"),
    (group_sizes, "Allocation.min_group = 3"),
    (group_sizes, SMALL),
    (group_sizes, "Allocation.utility = 'solved'"),
    (group_sizes, "Allocation.prior = (0.1, 3.0)"),
    (group_sizes, "Allocation.waves = 2"),
    (group_sizes, "Allocation.block_size = 2"),
    (group_sizes, "Allocation.refit_every = 2", SMALL),
    (group_sizes, "Allocation.refit_window = 2", SMALL, "Allocation.refit_every = 2"),
    (group_sizes, "Allocation.history_discount = 0.5", SMALL),
    (group_sizes, "Allocation.max_draws = 1", "Allocation.strategy = 'dynamic_sampling'"),
    (group_sizes, "Allocation.focus = 3.5", "Allocation.strategy = 'curriculum'"),
    (
        group_sizes,
        "Allocation.options = {'round_size': 3}",
        "Allocation.strategy = 'reinforce_ada'",
    ),
    (rollouts, "Run.seed = 1"),
    (rollouts, "Model.source = 'other'"),
    (rollouts, "Model.dtype = 'bfloat16'"),
    (rollouts, f"Data.reward = '{__name__}:in_main_thread'"),
    (rollouts, "Data.reward_weights = {'a': 0.5}", *TWO),
    (rollouts, "Data.success = 'b'", *TWO),
    (rollouts, "Data.reward_workers = 2", *TWO),
    (rollouts, "Data.reward_seconds = 0.01", f"Data.reward = '{__name__}:hangs_on_a_7'"),
    (rollouts, "Data.reward_lag = 32"),
    (rollouts, "Sampling.stop = ['1', '2']"),
    (scripted_rollouts, "Sampling.max_new_tokens = 4"),
    (rollouts, "Sampling.temperature = 0.5"),
    (rollouts, "Sampling.top_p = 0.8"),
    (scripted_rollouts, "Sampling.slots = 3"),
    (decode_calls, "Sampling.decode_steps = 1", "Sampling.halvings = 0"),
    (rollouts, "Sampling.halvings = 0", "Sampling.halvings = 1", "Sampling.decode_steps = 1"),
    (rollouts, "Objective.advantage = 'rloo'"),
    (rollouts, "Objective.weighting = 'rollout'"),
    (rollouts, "Objective.skip_below = 1.5"),
    (rollouts, "Objective.overlong_tokens = 2"),
    (arithmetic, "Model.remat = True"),
    (arithmetic, "Model.lora_rank = 2"),
    (arithmetic, "Model.lora_alpha = 4.0", "Model.lora_rank = 2"),
    (arithmetic, "Objective.name = 'gspo'"),
    (arithmetic, "Objective.clip_low = 0.1"),
    (arithmetic, "Objective.clip_high = 0.3"),
    (arithmetic, "Objective.kl = 0.1"),
    (arithmetic, "Objective.entropy_coef = 0.1"),
    (arithmetic, "Optimizer.micro_batch = 4"),
    (weights, "Optimizer.learning_rate = 1e-3"),
    (weights, "Optimizer.warmup_steps = 2"),
    (weights, "Optimizer.weight_decay = 0.5"),
    (weights, "Optimizer.max_grad_norm = 1e-6"),
    (weights, "Optimizer.updates = 2"),
    (weights, "Optimizer.minibatches = 2"),
    (weights, "Optimizer.name = 'optax:sgd'"),
    (weights, "Optimizer.beta1 = 0.5", "Optimizer.updates = 2"),
    (weights, "Optimizer.beta2 = 0.5", "Optimizer.updates = 2"),
    (weights, "Optimizer.epsilon = 0.1"),
    (weights, *DECAYING),
    (weights, "Optimizer.decay_steps = 1", *DECAYING),
    (weights, "Optimizer.final_rate_ratio = 0.5", *DECAYING),
    (first_weights, WARM),
    (first_weights, "WarmStart.epochs = 0.5"),
    (first_weights, "WarmStart.until_accuracy = 1e-9", WARM),
    (first_weights, "WarmStart.batch_size = 4", WARM),
    (first_weights, "WarmStart.learning_rate = 0.1", WARM),
    (folder, "Run.steps = 3"),
    (folder, "Run.rollouts = 33"),
    (folder, "Run.checkpoint_every = 3"),
    (folder, "Run.keep_checkpoints = 1"),
    (folder, "Run.eval_every = 3"),
    (folder, "Run.eval_samples = 9"),
    (failure, "Run.max_failed_steps = 2", f"Data.reward = '{__name__}:ungraded'"),
    (folder, "Run.eval_temperature = 0"),
    (folder, "Run.keep_best = 'rewards/b'", *TWO),
    (folder, f"Run.callbacks = ['{__name__}:stop']"),
    (folder, "Run.profile_step = 1"),
    (folder, "Run.tensorboard = True"),
    (folder, "Run.wandb_project = 'p'"),
    (refusal, "Mesh.sampling = 1"),
    (folder, "Run.epochs = 0.05"),
    (refusal, "WarmStart.source = 'rows.jsonl'"),
    (branching, "Run.start_from = 'there'", "Run.start_from = 'nowhere'"),
    (branching, "Run.start_step = 1", "Run.start_from = 'parent'"),
    (rollouts, "Sampling.top_k = 2"),
    (rollouts, "Sampling.min_p = 0.9"),
    (rollouts, "Objective.mask_cut_off = True"),
    (arithmetic, "Model.lora_targets = ['v_proj']", "Model.lora_rank = 2"),
    (sampling_weights, "Run.lag = 1", "Run.eval_every = 0"),
    (refusal, "Model.attention = 'cudnn'"),
    (refusal, "Model.decode_tensor = 2"),
    (on_a_gpu, "Model.deterministic = False"),
    (prompts, TOOL),
    (prompts, GAME),
    (episodes, "Data.unfinished_reward = -1.0", GAME),
    (episodes, "Sampling.max_turns = 2", GAME),
    (episodes, "Sampling.max_episode_tokens = 12", GAME),
    (episodes, "Sampling.waiting_share = 1.0", GAME),
    (episodes, "Data.turn_seconds = 0.001", GAME.replace("Endless", "Slow"), *FEW),
    (refusal, "Teacher.source = 'tiny'"),
    (distilled, "Teacher.weight = 2.0", "Teacher.source = 'other'"),
    (agent, "Data.agent = 'examples.hints_agent:play'"),
    (refusal, "Mesh.data = 2"),
    (refusal, "Mesh.fsdp = 2"),
    (refusal, "Mesh.tensor = 2"),
]


def steps_of(log):
    return [row["step"] for row in log[0]]


def moved(before, after):
    return max(np.abs(np.subtract(x, y)).max() for x, y in zip(before, after, strict=True))


def only_adds(file):
    return lambda before, after: after == (before[0], sorted([*before[1], file]))


# What the change must be, where no other test says so. Each is of (before, after).
EFFECTS = {
    "Run.max_failed_steps": lambda before, after: "1 to 4" in before and "1 to 2" in after,
    "Data.grading_seconds": lambda *x: [grades for grades, _ in x] == [[(1, 0)] * 2, [(0, 1)] * 2],
    "Data.grading_workers": lambda before, after: (before[1], after) == (2, (before[0], 1)),
    "Data.reward_workers": lambda before, after: before[3] == after[3] + 1,
    "Allocation.batch_size": lambda _, after: {len(sizes) for sizes in after} == {5},
    "Allocation.group_size": lambda _, after: {sum(sizes) for sizes in after} == {24},
    "Allocation.min_group": lambda *x: [np.min(sizes) for sizes in x] == [2, 3],
    "Allocation.max_group": lambda before, after: np.max(before) > np.max(after) == 12,
    "Allocation.max_draws": lambda before, after: max(map(len, before)) > max(map(len, after)) == 4,
    "Sampling.max_new_tokens": lambda _, after: np.shape(after[0]) == (32, 4),
    "Sampling.temperature": lambda before, after: np.sum(after[0]) > np.sum(before[0]),
    "Sampling.top_p": lambda before, after: np.sum(after[0]) > np.sum(before[0]),
    "Sampling.halvings": lambda before, after: after[2] < before[2],
    "Model.remat": lambda before, after: after[0] != before[0] and after[1] == before[1],
    # Adam's first update moves a weight by the learning rate, which was 3e-4.
    "Optimizer.learning_rate": lambda *x: moved(*x) == pytest.approx(7e-4, rel=0.01),
    "Optimizer.warmup_steps": lambda *x: moved(*x) == pytest.approx(2e-4, rel=0.01),
    "Run.lag": lambda before, after: after[:3] == [before[0], *before[:2]] != before[:3],
    "Run.steps": lambda _, after: steps_of(after) == [1, 2, 3, 0, 2, 3],
    "Run.rollouts": lambda _, after: steps_of(after) == [1, 2, 0, 2],
    "Run.eval_every": lambda _, after: steps_of(after) == [1, 2, 3, 4, 0, 3, 4],
    "Run.checkpoint_every": lambda before, after: (
        (after[0], set(after[1]) ^ set(before[1])) == (before[0], {"2", "3"})
    ),
    "Run.keep_checkpoints": lambda before, after: (
        (after[0], set(after[1]) ^ set(before[1])) == (before[0], {"2"})
    ),
    "Run.keep_best": only_adds("0"),
    "Run.profile_step": only_adds("profile"),
    "Run.tensorboard": only_adds("tensorboard"),
    "Run.wandb_project": only_adds("wandb-id"),
}
NAMES = [change.split()[0] for _, change, *_ in CHANGES]


@pytest.fixture(scope="module")
def observe(llama_folder, tmp_path_factory):
    files = tmp_path_factory.mktemp("settings")
    rows = [{"question": f"{n}+9-9", "answer": n, "other": f"{n}0"} for n in range(30)]
    (files / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    listed = [row | {"answer": [1, 2]} for row in rows]
    (files / "lists.jsonl").write_text("\n".join(map(json.dumps, listed)))
    (files / "odd.csv").write_text(
        "question,answer\n" + "".join(f"{n}<turn>é,1\n" for n in range(9))
    )
    (files / "more.csv").write_text(
        "question,context,answer\n9,hi,#N/A\n" + "".join(f"{n},hi,1\n" for n in range(9))
    )
    write_model(files / "other", initializer_range=0.1)

    @functools.cache
    def observe(place, *settings):
        with contextlib.chdir(files):
            return place(quick_config(llama_folder, *settings), tmp_path_factory.mktemp("run"))

    return observe


def test_every_setting_has_a_change():
    assert sorted(NAMES) == sorted(Config().bindings())


@pytest.mark.parametrize("case", CHANGES, ids=NAMES)
def test_a_change_shows(observe, case):
    place, change, *both = case
    before, after = observe(place, *both), observe(place, *both, change)
    if place is refusal:
        assert before is None
        assert change.split()[0].partition(".")[0] in after
    else:
        assert after != before
        assert EFFECTS.get(change.split()[0], operator.ne)(before, after)


@pytest.mark.parametrize(
    "case",
    dict.fromkeys(
        (place, *both) for place, change, *both in CHANGES if change.split()[0] not in EFFECTS
    ),
    ids=lambda x: x[0].__name__,
)
def test_a_setting_that_stays_as_it_was_shows_nowhere(observe, case):
    """Otherwise noise, such as a time, an address or a NaN, would pass for a change."""
    place, *both = case
    assert observe(place, *both, "Run.seed = 0") == observe(place, *both)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (["Allocation.strategy = 'uniform'", "Allocation.waves = 2"], "Allocation.waves has no"),
        (["Model.lora_alpha = 4.0"], "no effect with Model.lora_rank = 0"),
        (["Allocation.strategy = 'knapsack'", SMALL], None),
        (
            ["Allocation.strategy = 'curriculum'", "Objective.advantage = 'rloo'"],
            "advantage has no",
        ),
        (["Allocation.strategy = 'curriculum'", "Objective.name = 'dr_grpo'"], None),
        (["Objective.skip_below = 0.5", "Objective.kl = 0.1"], "no effect with Objective.kl = 0.1"),
        (
            ["Objective.skip_below = 0.5", "Objective.entropy_coef = 0.1"],
            "skip_below has no effect with Objective.entropy_coef = 0.1",
        ),
    ],
)
def test_a_setting_that_another_switches_off_is_named(llama_folder, caplog, settings, warning):
    Trainer(quick_config(llama_folder, *settings))
    assert warning in caplog.text if warning else not caplog.text
