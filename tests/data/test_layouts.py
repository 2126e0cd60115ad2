import csv
import io
import json

import pytest

from adaroll_jax import Data, InputError
from adaroll_jax.data.demonstrations import read_demonstrations
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.tasks.reading import read_source

USER = {"role": "user", "content": "Q"}
ANSWERS = ["007", "1/2", "1080", "None", "NA", "27.0", "2020-01", "=1+1", "1e5"]
ROWS = [(f'Say "{n}";\nthen, stop. é', answer) for n, answer in enumerate(ANSWERS)]


def read(tmp_path, name, content, **columns):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = Data(**{f"{what}_column": column for what, column in columns.items()})
    return read_source(str(tmp_path / name), data)["train"]


def table(header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *ROWS])
    return text.getvalue()


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "2 + 3 = <<2+3=5>>5\n#### 5"},
        {"problem": "Q", "solution": r"Not $\boxed{4}$ but $\boxed{5}$.", "level": "Level ?"},
        {"problem": "Q", "solution": r"$\boxed{05}$", "answer": "5"},
        {"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "5"}},
        {"prompt": [USER], "reward_model": {"ground_truth": {"solution": "…", "target": "5"}}},
        {"Query": "Q", "Final Answer": 5},
        {"input": "Q", "target": "5"},
        {"instruction": "Q", "output": "5"},
        {"prompt": "Q", "completion": "#### Working\nSo it is \\boxed{5}."},
        {"problem": "Q", "solution": "It is \\boxed{5}.\n#### Check\nok", "label": "algebra"},
        {"prompt": "Q", "label": "5"},
        {"messages": [USER], "answer": "5"},
        {"messages": [USER, {"role": "assistant", "content": "Add.\n#### 5"}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "5"}]},
    ],
)
def test_the_usual_layouts_need_no_setting(tmp_path, row):
    (question,) = read(tmp_path, "rows.jsonl", json.dumps(row))
    assert (question.text, question.answer) == ("Q", "5")


def test_named_columns(tmp_path):
    row = {"question": "no", "answer": "no", "Frage": "Q", "info": {"gold": "5"}}
    (question,) = read(tmp_path, "a.jsonl", json.dumps(row), question="frage", answer="info.gold")
    assert (question.text, question.answer) == ("Q", "5")
    questions = read(tmp_path, "a.csv", table(["Frage", "a.b"]), question="Frage", answer="a.b")
    assert [question.answer for question in questions] == ANSWERS


def test_a_named_column_is_taken_whole(tmp_path):
    row = json.dumps({"input": "Q", "output": "x + y + 1"})
    assert read(tmp_path, "a.jsonl", row, answer="output")[0].answer == "x + y + 1"


def test_a_column_is_not_one_rows_answer_and_anothers_category(tmp_path):
    rows = [{"question": "Q", "answer": "5", "label": "a"}, {"question": "R", "label": "b"}]
    with pytest.raises(InputError, match="line 2 would take its answer from 'label'"):
        read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    "content", ["question,answer,\nHow many?,1,080", "question,answer,notes\nA,1,\nB,1,080,"]
)
def test_a_bare_comma_cannot_shorten_an_answer(tmp_path, content):
    with pytest.raises(InputError, match="must be in quotes"):
        read(tmp_path, "a.csv", content)


def test_a_chats_earlier_turns_are_kept(tmp_path):
    row = {"prompt": [{"role": "system", "content": "Be brief."}, USER], "answer": "5"}
    (question,) = read(tmp_path, "rows.jsonl", json.dumps(row))
    assert [turn.as_message() for turn in question.earlier_turns] == row["prompt"][:1]


def test_working_with_no_final_answer_is_left_out_and_counted(tmp_path, caplog):
    rows = [{"problem": "Q", "solution": x} for x in (r"\boxed{5}", "Add 2 and 3, then stop.")]
    assert len(read(tmp_path, "rows.json", json.dumps(rows))) == 1
    assert "1 rows with an empty question or answer: rows.json row 2" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "Add", "query": "2, 3", "output": "5"}, "has instruction, query. Name"),
        ({"question": "Q", "answer": "First we add the two, and then we get 5."}, "like working"),
        ({"question": "Q", "result": "5"}, "one 'answer' field; it has question, result"),
        ({"messages": [USER, USER | {"role": "bot2"}], "answer": "5"}, "'role' system, user"),
        ({"messages": [USER | {"role": "system"}], "answer": "5"}, "must end with the user's"),
        (
            {"messages": [USER, USER | {"role": "assistant"}], "label": 1},
            "last reply or in 'label'",
        ),
        ({"prompt": str([USER]), "answer": "5"}, "an object written out as text"),
        ({"prompt": "Q", "reward_model": '{"ground_truth": "5"}'}, "an object written out"),
        ({"question": "Q" * 10**6, "answer": "5"}, "1,000,001 characters, and the limit"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"line 2.*{cause}"):
        read(tmp_path, "rows.jsonl", "\n" + json.dumps(row))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("a.csv", table().encode("utf-8-sig")),
        ("a.txt", table(delimiter="\t").encode("utf-16")),
        ("a.tsv", table(delimiter="\t", lineterminator="\n")),
        ("A.CSV", table(["Problem ", "ANSWER"], delimiter=";")),
        ("a.csv", "Questions, with answers\n,\n" + table(lineterminator="\r\n\r\n")),
    ],
    ids=["clean", "bom", "utf-16", "tsv", "semicolons", "title-and-blanks"],
)
def test_a_table_as_people_save_it_keeps_every_answer_as_written(tmp_path, name, content):
    assert [(q.text, q.answer) for q in read(tmp_path, name, content)] == ROWS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("How many?,1,080", "line 20 has 3 cells"),
        ('"How many?,5\nNext,6', "line 20 is not valid CSV"),
        ("Q" * 2 * 10**6 + ",5", "line 20 .*larger than field limit"),
    ],
    ids=["comma", "quote", "size"],
)
def test_a_broken_row_of_a_table_is_named_by_its_line(tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "a.csv", table() + line)


@pytest.mark.parametrize(
    ("content", "completion"),
    [
        ("prompt,completion\nThe sky is,  blue", "  blue"),
        ('completion\tprompt\n blue\t"The sky,\nit is"', " blue"),
        ('prompt,completion\nThe sky is," blue, or grey"', " blue, or grey"),
        ("prompt, completion\nThe sky is, blue", "blue"),
        ('prompt,completion\nThe sky is, "blue, or grey"', "blue, or grey"),
        ('prompt,completion\nAs JSON,"{""role"": 1}"', '{"role": 1}'),
    ],
)
def test_a_completion_keeps_the_spaces_that_start_it_but_no_padding(tmp_path, content, completion):
    (tmp_path / "a.csv").write_text(content)
    tokenizer = Tokenizer.of_bytes()
    read = read_demonstrations(
        tmp_path / "a.csv", Renderer(tokenizer, Data()), positions=99, reserved=[]
    )
    assert [tokenizer.decode_reply(x.tokens) for x in read.training] == [completion]
