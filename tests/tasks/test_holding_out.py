"""Every row is trained on, held out or named, and is read in only one way."""

import json
import random
import re
from pathlib import Path

import pytest

from adaroll_jax import Data, InputError, grade
from adaroll_jax.config.rewards import make_harness, make_rewards
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.tasks.reading import read_source
from adaroll_jax.tasks.splits import split_questions
from tests.cli.commands import adaroll


class Game:
    def __init__(self, row): ...

    def prompt(self):
        return "Play"

    def step(self, reply): ...


def split(rows, held_out=None, environment=None, rewards=lambda response: 0, **settings):
    data = Data(**settings)
    harness = make_harness(data, Calls(1), environment=environment)
    training, sets = split_questions(
        data, make_rewards(data, rewards, None, harness), rows, held_out
    )
    return training, sets[""]


def left_out(caplog):
    return sum(map(int, re.findall(r"Left out (\d+) training questions", caplog.text)))


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_trained_on_held_out_or_named_and_none_is_both(seed, caplog):
    rng, environment = random.Random(seed), Game if seed % 2 else None
    rows = [
        {"prompt": "a" + "".join(rng.choices("aAb 1", k=4)), "x": rng.randrange(3), "id": n}
        for n in range(200)
    ]
    training, held_out = split(rows, environment=environment)
    assert len(training) + len(held_out) + left_out(caplog) == len(rows)
    given = [
        {(q.row["prompt"], q.row["x"] if environment else None) for q in part}
        for part in (training, held_out)
    ]
    assert all(given)
    assert not given[0] & given[1]


@pytest.mark.parametrize(
    ("row", "twin", "environment"),
    [
        (lambda n: {"file": Path(f"{n}.txt")}, lambda n: {"file": Path(f"{n}.txt")}, Game),
        (lambda n: {"x": n, "id": n}, lambda n: {"x": n, "id": 100 + n}, Game),
        (
            lambda n: {"prompt": f"{n}"},
            lambda n: {
                "prompt": [{"role": "system", "content": "Hi"}, {"role": "user", "content": f"{n}"}]
            },
            None,
        ),
    ],
)
def test_a_held_out_row_is_not_trained_on_under_another_spelling(row, twin, environment, caplog):
    rows, held_out = list(map(row, range(30))), list(map(twin, range(10)))
    training, _ = split(rows, held_out, environment, system_prompt="Hi")
    assert ([q.row for q in training], left_out(caplog)) == (rows[10:], 10)
    with pytest.raises(InputError, match="none is left to train on"):
        split(rows[:10], held_out, environment, system_prompt="Hi")


@pytest.mark.parametrize("row", [{"question": " raw ", "prompt": "made: "}, {"question": " raw "}])
def test_rewards_never_change_the_prompt(row):
    def tidy(response):
        return 0

    rows = [row | {"answer": "1"}]
    texts = {split(rows, rewards=x)[0][0].text for x in (None, [grade, tidy], tidy)}
    assert texts == {row.get("prompt", "raw")}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"choices": ["red", "green", "blue"], "answer": 2}, "index into 'choices'"),
        ({"choices": ["1", "2", "3"], "answer": 2}, "index into 'choices'"),
        ({"answer": "41", "target": "42"}, "ambiguous: 'answer' gives '41', and 'target'"),
    ],
)
def test_an_answer_with_two_meanings_is_refused(row, cause, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "?"} | row))
    for source in ([{"question": "?"} | row], tmp_path / "rows.jsonl"):
        with pytest.raises(InputError, match=cause):
            read_source(source)


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"answer": None, "label": "B"}, "B"),
        ({"answer": "So #### 42", "target": 42.0}, "42"),
        ({"choices": ["1", "2"], "answer": "2"}, "2"),
    ],
)
def test_an_answer_with_one_meaning_is_read(row, answer):
    assert read_source([{"question": "?"} | row])["train"][0].answer == answer


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"choices": ["red", "blue"], "answer": "B"}, "? A: red\nB: blue"),
        ({"choices": ["red", "blue"], "n": 3}, "? red\nblue"),
    ],
)
def test_the_command_shows_lettered_choices_and_rows_without_an_answer(row, question, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "?"} | row))
    status, output, _ = adaroll("data", tmp_path / "rows.jsonl", "--prompt", "{question} {choices}")
    assert (status, json.loads(output)["question"]) == (0, question)


def test_choices_are_added_to_a_question_whose_answer_is_a_letter():
    rows = [{"question": "?", "choices": ["red", "blue"], "answer": "B"}]
    assert read_source(rows)["train"][0].text == "?\nA: red\nB: blue"


def test_a_spreadsheets_error_and_its_total_are_left_out(tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("question,answer\nQ,1\nR,#DIV/0!\nTotal,1\n")
    assert [q.text for q in read_source(tmp_path / "rows.csv")["train"]] == ["Q"]
    assert "Left out 2 rows" in caplog.text


@pytest.mark.parametrize("row", [{"question": "?", "answer": "1"}, {"answer": "1"}])
def test_a_columns_name_cannot_command_the_terminal(row, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"\x1b[2J": "some more text"}))
    errors = adaroll("data", tmp_path / "rows.jsonl")[2]
    assert ("\x1b" in errors, r"\x1b[2J" in errors) == (False, True)
