import datetime
import json
import operator
import re
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from adaroll_jax import Data, InputError
from adaroll_jax.tasks import splits
from adaroll_jax.tasks.reading import read_source

CLEAN = '{"question": "Café?", "answer": "007"}\n{"question": "b", "answer": "1 + 1\\n#### 27.0"}\n'
PAIRS = [("Café?", "007"), ("b", "27.0")]


def split_questions(data):
    training, sets = splits.split_questions(data)
    return training, sets[splits.UNNAMED]


def pairs(questions):
    return [(question.text, question.answer) for question in questions]


def write_questions(path, texts):
    path.write_text("".join(json.dumps({"question": t, "answer": "1"}) + "\n" for t in texts))
    return str(path)


def write_parquet(path, rows):
    path.parent.mkdir(exist_ok=True)
    columns = dict(zip(["question", "answer"], zip(*rows, strict=True), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace('"question"', '"Question "').strip().encode(),
        CLEAN.replace('"1 + 1\\n#### 27.0"', "27.0").encode(),
        json.dumps(list(map(json.loads, CLEAN.splitlines())), indent=2).encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf-blank", "header-case", "number", "array"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    assert pairs(read_source(str(tmp_path / "rows.jsonl"))["train"]) == PAIRS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((CLEAN + '{"question": ').encode(), "line 3 is not valid JSON"),
        ((CLEAN + '{"text": "c", "answer": "1"}').encode(), "line 3 must have one 'question'"),
        ((CLEAN + '{"question": "c", "answer": [[1]]}').encode(), "line 3: 'answer' must be text"),
        (b'{"question": "c", "answer": 1, "answer": 2}', "a key occurs twice"),
        (CLEAN.encode("cp1252"), "line 1 is not UTF-8"),
        (b"", "holds no row"),
    ],
)
def test_a_broken_row_is_named(tmp_path, content, cause):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_source(str(tmp_path / "rows.jsonl"))


def test_empty_answers_are_left_out_and_counted(tmp_path, caplog):
    empty = '{"question": "c", "answer": "#### "}\n{"question": "d", "answer": null}\n'
    (tmp_path / "rows.jsonl").write_text(CLEAN + empty)
    assert pairs(read_source(str(tmp_path / "rows.jsonl"))["train"]) == PAIRS
    assert "2 rows with an empty question or answer: rows.jsonl line 3" in caplog.text


def test_parquet(tmp_path):
    write_parquet(tmp_path / "rows [1].parquet", PAIRS)
    assert pairs(read_source(str(tmp_path / "rows [1].parquet"))["train"]) == PAIRS


def test_typed_columns_keep_their_value_or_are_refused(tmp_path):
    file = tmp_path / "rows.parquet"
    write_parquet(file, [("a", np.float32(0.1))])
    assert pairs(read_source(str(file))["train"]) == [("a", "0.1")]
    for rewritten in (datetime.datetime(2020, 1, 1), 12345678901234567890.0, np.float32(123456789)):
        write_parquet(file, [("a", rewritten)])
        with pytest.raises(InputError, match="row 1: 'answer' must be text or an exact number"):
            read_source(str(file))


def test_a_data_set_laid_out_as_gsm8k_is_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    card = "---\nconfigs:\n"
    for subset in ("main", "socratic"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - split: {split}\n    path: {subset}/{split}-*\n"
            rows = [(f"{subset} {split}", "so\n#### 1,080")]
            write_parquet(tmp_path / subset / f"{split}-00000-of-00001.parquet", rows)
    (tmp_path / "README.md").write_text(card + "---\n")

    for source, subset in [(str(tmp_path), "main"), (f"{tmp_path}:socratic", "socratic")]:
        training, held_out = split_questions(Data(source=source))
        assert pairs(training) == [(f"{subset} train", "1,080")]
        assert pairs(held_out) == [(f"{subset} test", "1,080")]


def test_gsm8k_loads_whole(gsm8k):
    data = Data(source=gsm8k / "train.jsonl", eval_source=gsm8k / "test.jsonl", eval_size=5000)
    training, held_out = split_questions(data)
    assert (len(training), len(held_out)) == (7473, 1319)
    assert training[0].answer == "72"
    assert all(re.fullmatch(r"-?[\d,]+", question.answer) for question in training + held_out)


@pytest.mark.parametrize(
    ("name", "rows", "empty"),
    [
        ("train.parquet", 7496, "4 rows"),
        ("test.parquet", 4999, "1 rows"),
        ("math500.jsonl", 500, ""),
    ],
)
def test_math_loads_with_no_setting(math_data, caplog, name, rows, empty):
    questions = read_source(str(math_data / name))["train"]
    assert len(questions) == rows
    assert (empty in caplog.text) if empty else not caplog.text
    assert max(len(question.answer) for question in questions) < 200
    assert {question.level for question in questions} >= {1, 2, 3, 4, 5}


def test_arithmetic_is_right_and_held_out_even_up_to_operand_order():
    def parts(question):
        left, symbol, right = re.fullmatch(r"(\d+)(\D)(\d+)", question.text).groups()
        operation = {"+": operator.add, "-": operator.sub, "*": operator.mul}[symbol]
        assert str(operation(int(left), int(right))) == question.answer
        return symbol, frozenset([left, right])

    training, held_out = split_questions(Data())
    assert len(held_out) == 256
    assert not set(map(parts, training)) & set(map(parts, held_out))
    assert min(Counter(question.level for question in held_out).values()) >= 20


def test_no_copy_of_a_held_out_question_is_trained_on(tmp_path):
    texts = [f"What is {n}?" for n in range(20)]
    source = write_questions(tmp_path / "a.jsonl", texts + [f"what  is {n} ?" for n in range(20)])
    training, held_out = split_questions(Data(source=source))

    def numbers(questions):
        return {re.search(r"\d+", question.text).group() for question in questions}

    assert (len(training), len(held_out)) == (32, 4)
    assert not numbers(training) & numbers(held_out)


def test_the_whole_of_an_evaluation_file_is_barred_from_training(tmp_path, caplog):
    source = write_questions(tmp_path / "a.jsonl", "abcde")
    other = write_questions(tmp_path / "b.jsonl", "def")
    training, held_out = split_questions(Data(source=source, eval_source=other, eval_size=1))
    assert [question.text for question in training] == list("abc")
    assert len(held_out) == 1
    assert "2 training questions that are also held out" in caplog.text
    with pytest.raises(InputError, match="none is left to train on"):
        split_questions(Data(source=source, eval_source=source))
