"""A stored run's rows have the fingerprints that its release gave them.

earlier_digests.json was written by commit 97e4369, which read rows by versions 1 to 3.
"""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path

import pytest

from adaroll_jax import Data
from adaroll_jax.config.rewards import make_rewards
from adaroll_jax.data.earlier_rules import readers_of
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.tasks.splits import UNNAMED, split_questions
from adaroll_jax.tasks.task import Task
from tests.data.earlier_rows import DEMONSTRATIONS, QUESTIONS
from tests.data.templates import tokenizers_for

DIGESTS = json.loads(Path(__file__).with_name("earlier_digests.json").read_text())
FAMILIES = ["qwen2_5", "qwen3_5_nothink", "smollm3", "smollm2"]


@functools.cache
def tokenizer(family, version):
    return dataclasses.replace(tokenizers_for(family)[0], text_version=version)


def digest(fingerprints):
    return hashlib.sha256("".join(fingerprints).encode()).hexdigest()[:12]


def that_rendered(name, families):
    """The others failed on arguments that are JSON text."""
    return [x for x in families if name != "calls" or not x.startswith(("qwen3_5", "deepseek"))]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_stored_run_trains_on_and_holds_out_the_same_rows(name, version):
    rows, fingerprints = list(map(QUESTIONS[name], range(30))), []
    for reward, prompt in [(None, "{question}"), (lambda response: 0, "{question} {choices}")]:
        reader = readers_of(version, Data(prompt=prompt))[0]
        training, sets = split_questions(reader, make_rewards(reader.data, reward), rows)
        for family in that_rendered(name, FAMILIES):
            for questions in (training, sets[UNNAMED]):
                task = Task.of_all(questions, tokenizer(family, version), reader.data)
                fingerprints.append(reader.fingerprint(task.questions, task.prompts))
    assert digest(fingerprints) == DIGESTS[f"{name} {version}"]


@pytest.mark.parametrize("name", DEMONSTRATIONS)
def test_a_stored_run_fine_tunes_on_the_same_tokens(name):
    rows, fingerprints = list(map(DEMONSTRATIONS[name], range(30))), []
    for family in that_rendered(name, [*FAMILIES, "deepseek_r1_distill"]):
        for data in (Data(prompt="{x}="), Data(prompt="{context} {question}", chat=False)):
            read = readers_of(3, data)[1]
            shown = read(rows, Renderer(tokenizer(family, 3), data), positions=9000, reserved=[])
            fingerprints.append(shown.fingerprint())
    assert digest(fingerprints) == DIGESTS[name]
