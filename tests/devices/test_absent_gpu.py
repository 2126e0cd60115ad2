"""What JAX's CUDA plug-in makes of our programs, for a GPU that is not here."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys

import jax
import pytest

from tests.cli.commands import adaroll
from tests.devices import compiled_for_a_gpu

HAS_COMPILER = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_COMPILER, reason="JAX's CUDA plug-in is not installed"),
]
SLOTS, SMALLEST_KERNEL, PAGE = 256, 1536 * 256, [128, 128]
VIEWS = ("parameter", "get-tuple-element", "bitcast", "tuple", "while")


def compiled(folder, *settings):
    optimising = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    words = [sys.executable, "-m", compiled_for_a_gpu.__name__, folder, *settings]
    subprocess.run(words, env=os.environ | optimising, check=True)
    return {file.name: file.read_text() for file in folder.iterdir()}


def copies_in_the_loop(text):
    """The pools and the weights that a token makes, apart from its writes to the pages."""
    loops = re.findall(r" while\(.*body=(%[\w.]+)", text[text.index("\nENTRY") :])
    body = max((text.split(f"\n{name} ")[1].split("\n}")[0] for name in loops), key=len)
    made = re.findall(r"%(\S+) = \(?\w+\[([\d,]+)\].*? ([\w-]+)\(%", body)
    made = [(name, list(map(int, x.split(",")))) for name, x, kind in made if kind not in VIEWS]
    writes = [(name, shape) for name, shape in made if "scatter" in name and shape[-2:] == PAGE]
    assert len(writes) == 2 * 2
    pool, pages = math.prod(writes[0][1]), writes[0][1][-3]
    return [
        (name, shape)
        for name, shape in made
        if math.prod(shape) >= SMALLEST_KERNEL
        and (math.prod(shape) >= pool / 4 or not {SLOTS, pages, 2 * pages} & set(shape))
        and (name, shape) not in writes
    ]


def test_decoding_copies_nothing_and_cublas_does_the_updates_products(tmp_path):
    programs = compiled(tmp_path)
    assert copies_in_the_loop(programs["decode"]) == []
    assert ("__cudnn$fmhaSoftmaxBackward" in programs["add_bundle"]) == (
        jax.__version_info__ < (0, 11)
    )
    assert "__triton_gemm" not in programs["add_bundle"]
    assert not re.search(r" dot\(", programs["add_bundle"])
    assert programs["add_bundle"].count('custom_call_target="__cublas') > 3 * 7


def test_under_lora_decoding_reads_the_base_where_it_lies(tmp_path):
    assert copies_in_the_loop(compiled(tmp_path, "Model.lora_rank = 16")["decode"]) == []


def test_a_small_model_compiles_for_two_gpus():
    options = ["--gin_param", "Data.max_prompt_tokens = 9", "--json"]
    status, output, errors = adaroll("plan", "tiny", "--topology", "h100-2", *options)
    assert status == 0, errors
    plan = json.loads(output)
    assert (plan["fits"], plan["mesh"]["fsdp"], plan["decode_tensor"]) == (True, 2, 1)
    assert plan["kernels"]["update"] == "cuDNN"
    assert plan["state_bytes"] < plan["update_bytes"] <= plan["peak_bytes"] < 2**30
