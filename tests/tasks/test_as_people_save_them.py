"""Public layouts and damaged files, through `adaroll data` and the held-out split."""

import json
import random
import re

import pytest

from adaroll_jax import Data, InputError
from adaroll_jax.tasks.reading import read_source
from adaroll_jax.tasks.splits import UNNAMED, split_questions
from tests.cli.commands import adaroll


@pytest.fixture
def data(tmp_path):
    def data(name, content, *options):
        if not isinstance(content, str | bytes):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status, output, errors = adaroll("data", tmp_path / name, *options)
        rows = [tuple(json.loads(line).values()) for line in output.splitlines()]
        return (rows if status == 0 else status), errors

    return data


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


ROW = {"question": "1+1", "answer": "2"}


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.jsonl", [{"question": "Q", "final_answer": ["2"]}], [("Q", "2")]),
        ("a.jsonl", [{"question": "Q", "final_answer": ["-3"]}], [("Q", "-3")]),
        (
            "a.csv",
            "instruction,input,output\nAdd.,,2\nAdd.,1 2,3",
            [("Add.", "2"), ("Add.\n\n1 2", "3")],
        ),
        ("a.json", json.dumps({"data": [ROW]}), [("1+1", "2")]),
        ("a.json", json.dumps({"data": [{"messages": chat("Q", "2")}]}), [("Q", "2")]),
        ("a.csv", "question,solution\nQ,So far so good. <answer> 12 </answer>", [("Q", "12")]),
        ("a.tsv", 'question\tanswer\n"Hi\t2\t\nok\t3\t\n', [('"Hi', "2"), ("ok", "3")]),
        ("a.jsonl", [{"messages": chat("Q", "So she earns 20."), "answer": 2}], [("Q", "2")]),
        ("a.json", json.dumps({"notes": [{"a": 1}], "x": [ROW] * 2}, indent=1), [("1+1", "2")] * 2),
        ("a.json", json.dumps(ROW, indent=1), [("1+1", "2")]),
        ("a.tsv", 'question\tanswer\n"Two\t2\nOf 5"\t5', [('"Two', "2"), ('Of 5"', "5")]),
        ("a.tsv", 'question\tanswer\n"A" is\t1\n"B ""b"""\t2', [('"A" is', "1"), ('B "b"', "2")]),
        ("a.tsv", 'question\tanswer\n"Two\nlines"\t2', [("Two\nlines", "2")]),
        (
            "a.jsonl",
            [{"messages": chat("Q", "Let me think"), "answer": 2}],
            [("Q", "2", "Let me think")],
        ),
        ("a.jsonl", [{"prompt": chat("Q", "Step 1: "), "answer": 1}], [("Q", "1", "Step 1: ")]),
        ("a.jsonl", [{"messages": chat("Q", r"So \boxed{3}"), "answer": 2}], [("Q", "2")]),
        (
            "a.jsonl",
            [{"question": r"\frac \times", "answer": "x\ny\tz", "id": "a b"}],
            [(r"\frac \times", "x\ny\tz")],
        ),
    ],
)
def test_a_layout_reads_whole_with_no_setting(data, name, content, rows):
    found, errors = data(name, content)
    assert (found, "warning" in errors) == (rows, False)


@pytest.mark.parametrize(
    ("row", "prompt", "text"),
    [
        (
            {"Body": "Al has {x}.", "Question": "How many?"},
            "{body} {question}",
            "Al has {x}. How many?",
        ),
        (
            {"question": "Which?", "options": ["A) 1", "B) 2"]},
            "{question}\n{options}",
            "Which?\nA) 1\nB) 2",
        ),
        (
            {"question": "Make it", "nums": [3, 4], "target": 7},
            "Make {target} of {nums} {answer}",
            "Make 7 of 3, 4 {answer}",
        ),
        (
            {"question": "Q", "x": {"hint": "H"}, "solution": "S"},
            r"{x.hint}{question} \frac{y}{x} {solution}",
            r"HQ \frac{y}{x} {solution}",
        ),
    ],
)
def test_the_prompt_can_name_a_column(data, row, prompt, text):
    rows = [row | {"answer": 7}]
    assert data("a.jsonl", rows, "--prompt", prompt) == ([(text, "7")], "Read 1 questions\n")


def test_a_column_that_the_prompt_names_must_be_in_every_row(data):
    rows = [ROW | {"body": "B"}, ROW]
    for prompt in ("{body} {question}", "{body}"):
        status, errors = data("a.jsonl", rows, "--prompt", prompt)
        assert (status, "line 2" in errors) == (2, True)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *(("a.csv", f"question,answer\nQ,1\nR,{x}", "Left out") for x in ("#N/A", "NaN")),
        ("a.jsonl", f'{json.dumps(ROW)}\n\n{{"answer": "\\sqrt2"}}', "single backslash"),
        ("a.csv", "question,answer\nQ,1\nTotal,1", "Left out"),
        ("a.csv", "question,answer\nQ,1\nR,\\frac{1}{2", "would not be rewarded"),
        ("a.jsonl", "\n\n" + '{"question": ' * 5000 + "1" + "}" * 5000, "nested more than 50"),
        ("a.jsonl", "\n\n" + '{"question": ' * 60 + "1" + "}" * 60, "nested more than 50"),
        (
            "a.csv",
            "question,answer\nQ,1\nCafé,2".encode("cp1252"),
            "Data.encoding or with --encoding",
        ),
    ],
    ids=lambda x: ascii(x[-12:]),
)
def test_a_doubtful_row_is_named_with_its_cause(data, name, content, cause):
    errors = data(name, content)[1]
    assert (cause in errors, "line 3" in errors) == (True, True)


def test_an_encoding_is_a_setting(data):
    content = "question,answer\n5 € café,2".encode("cp1252")
    assert data("a.csv", content, "--encoding", "cp1252")[0] == [("5 € café", "2")]
    assert data("a.csv", content, "--encoding", "base64")[0] == 2


@pytest.mark.parametrize("name", ["gsm8k/test.jsonl", "math/math500.jsonl"])
def test_clean_public_files_raise_no_doubt(gsm8k, math_data, caplog, name):
    read_source(str(gsm8k.parent / name))
    assert [x.message for x in caplog.records if "empty question" not in x.message] == []


def test_the_two_broken_golds_of_maths_test_file_are_named(math_data, caplog):
    read_source(str(math_data / "test.parquet"))
    assert re.findall(r"row (\d+) \(", caplog.text) == ["1715", "4135"]


def test_repeated_held_out_rows_are_merged():
    repeated = [
        {"question": f"Q{n}", "answer": n, "extra_info": {"index": k}}
        for k in range(32)
        for n in range(30)
    ]
    held_out = split_questions(Data(), eval_source=repeated)[1][UNNAMED]
    assert sorted(int(q.answer) for q in held_out) == list(range(30))


def test_a_rows_identity_is_its_whole_prompt():
    rows = [{"messages": chat(f"x is {n}", "Yes", "What is x?"), "answer": n} for n in range(100)]
    training, sets = split_questions(Data(), source=rows)
    assert (len(training), len(sets[UNNAMED])) == (80, 20)
    assert len(split_questions(Data(), source=rows[:80], eval_source=rows[79:])[0]) == 79


PIECES = [*'{}[]",;:\t\n\r\\ \0|', "question", "answer", "1", "é", "\ufeff", "null", "1e999", '""']
SOUND = {
    "csv": 'question,answer\n"a, b",1\nc,2\n',
    "tsv": "question\tanswer\na\t1\nc\t2\n",
    "jsonl": '{"question": "a", "answer": 1}\n'
    '{"messages": [{"role": "user", "content": "c"}], "answer": [2]}',
    "json": '{"data": [\n{"question": "a", "answer": {"target": 1}}\n]}',
}


@pytest.mark.parametrize("suffix", SOUND)
def test_any_damage_gives_rows_or_an_error_that_names_the_file(tmp_path, suffix):
    rng, file, outcomes = random.Random(0), tmp_path / f"a.{suffix}", []
    for _ in range(1000):
        text = list(SOUND[suffix])
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.randint(0, 3)] = rng.choices(PIECES, k=rng.randint(0, 3))
        file.write_bytes("".join(text).encode() + b"\xff" * (rng.random() < 0.02))
        try:
            outcomes.append(all(q.text and q.answer for q in read_source(str(file))["train"]))
        except InputError as error:
            outcomes.append("refused" if file.name in str(error) else str(error))
    assert set(outcomes) == {True, "refused"}


@pytest.mark.parametrize("suffix", SOUND)
def test_a_long_run_of_any_piece_ends_where_quadratic_work_would_not(tmp_path, suffix):
    file, sound = tmp_path / f"a.{suffix}", SOUND[suffix]
    for piece in [*PIECES, '"\t', '{"a":', "\\b", "a ", '"\n']:
        for at in (0, sound.index("a", 16), sound.rindex("1")):
            file.write_text(sound[:at] + piece * (100_000 // len(piece)) + sound[at:])
            try:
                assert read_source(str(file))["train"]
            except InputError as error:
                assert file.name in str(error)  # noqa: PT017
