import importlib.util
import itertools
import json
import sys

import pytest

from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.devices.estimate import estimate, lengths_with_mean
from adaroll_jax.devices.largest_step import LargestStep
from adaroll_jax.devices.plan import advice
from adaroll_jax.devices.targets import find_target
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.known_shapes import QWEN_3_4B, TINY_CONFIG
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.settings import Model
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.prompts import PromptShape
from tests.cli.commands import adaroll


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
def test_a_small_model_compiles_for_a_tpu_with_its_state_divided(tmp_path):
    shape = TINY_CONFIG | {"num_hidden_layers": 1, "vocab_size": 4096}
    (tmp_path / "config.json").write_text(json.dumps(shape))  # no weights, and no tokenizer
    settings = [f"Model.source = '{tmp_path}'", "Mesh.tensor = 2", "Allocation.batch_size = 2"]
    settings += ["Data.max_prompt_tokens = 9", "Sampling.max_new_tokens = 128"]  # for its kernel
    options = [word for setting in settings for word in ("--gin_param", setting)]
    status, output, errors = adaroll("plan", "tiny", "--topology", "v5e-4", "--json", *options)
    assert status == 0, errors
    plan = json.loads(output)
    assert (plan["fits"], plan["mesh"]) == (True, {"data": 1, "fsdp": 2, "tensor": 2})

    divided, norms = 4096 * 64 + 4 * 64 * 64 + 3 * 64 * 128, 3 * 64
    assert plan["state_bytes"] == pytest.approx(3 * 4 * (divided / 4 + norms), abs=16)
    gradient = plan["state_bytes"] / 3
    assert plan["update_bytes"] > plan["state_bytes"] + gradient
    assert plan["state_bytes"] < plan["decode_bytes"] <= plan["peak_bytes"] < plan["limit_bytes"]


@pytest.mark.parametrize(
    ("preset", "published", "adapters"),
    [
        ("llama3.2-3b-gsm8k", 3_212_749_824, 0),
        ("qwen2.5-1.5b-math-curriculum", 1_543_714_304, 0),
        ("qwen3-4b-math-long", 4_022_468_096, 0),
        ("qwen3-0.6b-gsm8k-lora", 596_049_920, 10_092_544),
    ],
)
def test_a_preset_is_planned_at_its_models_published_size_with_no_download(
    preset, published, adapters, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    config = load_config(preset)
    network = Network(shapes_of(config.model.source), config.model, make_mesh(config.mesh))
    # Adam keeps two more of each weight that learns, and two counters.
    expected = 4 * (published + 3 * adapters if adapters else 3 * published) + 8
    assert LargestStep(config, network).state_bytes == expected


def test_a_teacher_is_counted_at_its_published_size_in_bfloat16():
    config = load_config("qwen3-0.6b-gsm8k-lora", ["Model.dtype = 'bfloat16'"])
    mesh, memory = make_mesh(config.mesh), find_target("l4").memory
    student = Network(shapes_of(config.model.source), config.model, mesh, memory)
    teacher = Network(QWEN_3_4B, Model(dtype="bfloat16"), mesh, memory, is_frozen=True)
    alone, taught = LargestStep(config, student), LargestStep(config, student, None, teacher)
    assert taught.teacher_bytes == pytest.approx(2 * 4_022_468_096, rel=1e-3)
    assert alone.sizes.room - taught.sizes.room == taught.teacher_bytes


def test_a_slices_name_counts_its_cores():
    assert [find_target(x).chips for x in ("v5e-16", "v5litepod-16", "v5p-16")] == [16, 16, 8]


@pytest.mark.parametrize(
    ("name", "cause"), [("v5e16", "mean 'v5e-16'"), ("v5e-16", '".[tpu]"'), ("L4", '".[cuda]"')]
)
def test_an_unknown_slice_or_a_missing_compiler_is_named(monkeypatch, name, cause):
    for compiler in ("libtpu", "jax_cuda12_plugin", "jax_cuda13_plugin"):
        monkeypatch.setitem(sys.modules, compiler, None)
    status, _, errors = adaroll("plan", "tiny", "--topology", name)
    assert (status, cause in errors) == (2, True)


def test_a_step_with_more_questions_than_slots_is_planned_without_the_tpu_compiler(llama):
    def peaks(batch_size):
        changes = [
            f"Allocation.batch_size = {batch_size}",
            "Sampling.slots = 8",
            "Data.max_prompt_tokens = 200",
        ]
        step = LargestStep(load_config("tiny-curriculum", changes), llama[0].network)
        assert list(step.phases()) == list(step.peaks)
        return step.peaks

    # Both hold 8 prompts at a time, though one may ask 16 questions and the other 64.
    small, large = peaks(2), peaks(8)
    assert (large["prefill"], large["decode"]) == (small["prefill"], small["decode"])


def test_the_plan_compiles_what_a_step_runs_and_sees_a_new_allocation(llama, monkeypatch):
    config = load_config("tiny", ["Allocation.batch_size = 2", "Data.max_prompt_tokens = 9"])

    def decode_peak():
        step = LargestStep(config, llama[0].network)
        list(itertools.islice(step.phases(), 3))
        return step.peaks["decode"]

    before, load = decode_peak(), PagedEngine.load

    def with_a_spare_cache(self, params):
        load(self, params)
        self.spare = self.programs.empty(50, 1, 100)

    monkeypatch.setattr(PagedEngine, "load", with_a_spare_cache)
    keys_and_values = 2 * 2 * 100 * 2 * 50 * 8 * 4  # × layers, pages, heads, positions, size, bytes
    assert decode_peak() - before == keys_and_values


def test_the_estimate_is_near_a_sum_done_by_hand_and_the_advice_fits_the_config():
    config, h100 = (
        load_config("qwen3-4b-math-long", ["Model.dtype = 'bfloat16'"]),
        find_target("h100"),
    )
    network = Network(
        shapes_of(config.model.source), config.model, make_mesh(config.mesh), h100.memory
    )
    sizes = Sizes(network, PromptShape(0), 1000, slots=64)
    found = estimate(network, sizes, Shapes(sizes.prompt, 8, 64, 1000), h100, mean=1000, moved=0)
    weights, cached = 4.022e9, 2 * 36 * 8 * 128 * 2 * 500  # the second is a token's, in bytes
    assert found["decode_seconds"] == pytest.approx(
        1000 * (2 * weights + 64 * cached) / 2.68e12, 0.01
    )
    assert 1.15 < found["update_seconds"] / (8 * weights * 64_000 / 494e12) < 1.25
    assert lengths_with_mean(3000, 8192, 512).mean() == pytest.approx(3000, abs=1)

    assert advice(config, "update", network, network) == [
        "set Model.lora_rank",
        "lower Sampling.max_new_tokens",
    ]
    config = config.replace({"Sampling.slots": 999, "Model.remat": False})
    assert advice(config, "decode", network, network)[0] == "set Sampling.slots = None"
    assert advice(config, "update", network, network)[0] == "keep Model.remat on"
