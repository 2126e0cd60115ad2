"""Whatever in a row could change what is asked is used, or refused by name."""

import csv
import json

import datasets
import jax.numpy as jnp
import pandas
import pytest

from adaroll_jax import Data, InputError
from adaroll_jax.config.rewards import make_harness, make_rewards
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.tasks.reading import read_source
from adaroll_jax.tasks.splits import UNNAMED, split_questions
from adaroll_jax.tasks.task import Task
from tests.cli.commands import adaroll
from tests.data.templates import tokenizers_for
from tests.data.test_demonstrations import SYSTEM, WITH_TOOLS, as_openai, turns

CAPITAL = {"question": "Capital of Norway?", "answer": "B"}
LETTERED = "Capital of Norway?\nA: Bergen\nB: Oslo"


def read(rows, rewards=None, **settings):
    data = Data(**settings)
    return read_source(rows, data, make_rewards(data, rewards))["train"]


@pytest.fixture
def table(tmp_path):
    def table(text, name="a.csv", **settings):
        (tmp_path / name).write_text(text)
        return [(q.text, q.answer) for q in read(tmp_path / name, **settings)]

    return table


@pytest.mark.parametrize("rewards", [None, lambda response: 0])
@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"A": "Bergen", "B": "Oslo", "C": ""}, LETTERED),
        ({"option_b": "Oslo", "option_a": "Bergen"}, LETTERED),
        ({"Choice 1": "Bergen", "Choice 2": "Oslo"}, LETTERED),
        ({"choices": {"text": ["Bergen", "Oslo"], "label": ["A", "B"]}}, LETTERED),
        ({"options": {"A": "Bergen", "B": "Oslo", "C": None}}, LETTERED),
        ({"choices": [{"label": "A", "text": "Bergen"}, {"label": "B", "text": "Oslo"}]}, LETTERED),
        ({"choices": ["Bergen", "Oslo"], "answer": "(b)"}, LETTERED),
        ({"choices": ["Bergen", "Oslo"], "question": LETTERED}, LETTERED),
        ({"choices": ["1", "2"], "question": "1 or 2?"}, "1 or 2?\nA: 1\nB: 2"),
        ({"options": ["A) Bergen", "B) Oslo"]}, "Capital of Norway?\nA) Bergen\nB) Oslo"),
        ({"options": "a ) Bergen , b ) Oslo"}, "Capital of Norway?\na ) Bergen , b ) Oslo"),
        ({"choices": ["Bergen", "Oslo"], "answer": "Oslo"}, "Capital of Norway?\nBergen\nOslo"),
        ({"context": "A map.", "A": "Bergen", "B": "Oslo"}, f"A map.\n\n{LETTERED}"),
        ({"context": "5", "question": "Is it 15?"}, "5\n\nIs it 15?"),
        ({"(A)": "Bergen", "(B)": "Oslo"}, LETTERED),
        ({"choices": ["Bergen", "Oslo"], "answer": "So #### B"}, LETTERED),
        ({"choices": ["Bergen", "Oslo"], "answer": {"ground_truth": "B"}}, LETTERED),
        ({"choices": ["A. Lee", "G. Ray"], "question": "?"}, "?\nA: A. Lee\nB: G. Ray"),
        ({"answer": "Oslo", "answer_1": "Oslo", "answer_2": "Kristiania"}, "Capital of Norway?"),
        ({"passage": "Norway", "id": 3, "source": "A big quiz book"}, "Capital of Norway?"),
        ({"question": "3*4", "a": 3, "b": 4, "answer": 12}, "3*4"),
    ],
)
def test_the_context_and_the_choices_are_in_the_prompt_once(row, text, rewards):
    assert read([CAPITAL | row], rewards)[0].text == text


@pytest.mark.parametrize("column", ["context", "system", "B"])
@pytest.mark.parametrize("ignored", [False, True])
def test_the_answers_column_is_never_shown(column, ignored):
    row = {"question": "1+1?", "A": "x", "C": "y", column: "77"}
    settings = {"answer_column": column, "ignore_columns": [column] * ignored}
    (question,) = read([row], lambda response, answer: 0, **settings)
    assert (question.text, question.earlier_turns, question.answer) == ("1+1?", (), "77")


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"A": "Bergen", "B": "Oslo"}, {"prompt": "Solve: {problem}"}, "column 'A'"),
        ({"answers": ["Bergen", "Oslo"]}, {}, "column 'answers'"),
        ({"alternative_a": "Bergen", "alternative_b": "Oslo"}, {}, "column 'alternative_a'"),
        ({"A": "x", "B": "y", "C": "z", "answer": 1}, {}, "looks like an index"),
        ({"choice1": "x", "choice2": "y", "answer": None, "label": 1}, {}, "looks like an index"),
        ({"answer0": "x", "answer1": "y", "answer": None, "label": 1}, {}, "looks like an index"),
        ({"answer": None, "completion": "3", "label": False}, {}, "a verdict on 'completion'"),
        ({"story": "Once"}, {"rewards": lambda response: 0}, "column 'story'"),
    ],
)
def test_a_question_that_would_lack_a_part_or_have_the_wrong_gold_is_refused(row, settings, cause):
    with pytest.raises(InputError, match=cause):
        read([{"problem": "Capital?", "answer": "B"} | row], **settings)


def test_choices_beside_a_nested_question_are_shown():
    choices = [{"label": "A", "text": "Bergen"}, {"label": "B", "text": "Oslo"}]
    row = {"question": {"stem": CAPITAL["question"], "choices": choices}, "answerKey": "B"}
    assert read([row], question_column="question.stem")[0].text == LETTERED


def test_gaps_of_pandas_and_arrays_of_jax_are_ordinary_cells():
    assert read([CAPITAL | {"x": pandas.NA, "y": jnp.ones(2)}], lambda response, y: 0)


def test_arc_reads_with_no_setting(tmp_path):
    choices = {"text": ["Bergen", "Oslo"], "label": ["A", "B"]}
    row = {"id": "x", "question": CAPITAL["question"], "choices": choices, "answerKey": "B"}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    assert [(q.text, q.answer) for q in read(tmp_path / "a.parquet")] == [(LETTERED, "B")]


def test_an_environments_row_shows_the_model_nothing_but_its_system_prompt():
    class Game:
        def __init__(self, row): ...

        def prompt(self):
            return "Guess"

        def step(self, reply): ...

    data = Data()
    rewards = make_rewards(data, None, None, make_harness(data, Calls(1), environment=Game))
    row = {"context": "secret", "choices": ["x"], "tools": ["hammer"], "system": "Play."}
    (question,) = read_source([row], data, rewards)["train"]
    assert (question.text, question.earlier_turns[0].content) == ("Guess", "Play.")


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2"])
def test_a_rows_system_prompt_tools_and_variables_are_rendered_as_transformers_does(family):
    (ours, theirs), thinks = tokenizers_for(family), {"enable_thinking": False}
    chats = [row | {"messages": row["messages"][:-1]} for row in WITH_TOOLS]
    expected = [
        theirs.apply_chat_template(
            [SYSTEM, *x["messages"]], tools=x["tools"], add_generation_prompt=True, **thinks
        ).input_ids
        for x in chats
    ]
    more = {"answer": "1", "system": SYSTEM["content"], "chat_template_kwargs": thinks}
    rows = [row | more for row in chats]
    for source in (rows, datasets.Dataset.from_list(rows), [as_openai(x) | more for x in chats]):
        assert Task.of_all(read(source), ours, Data(system_prompt="Other")).prompts == expected


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        ([{"scenario": "Al has three apples."}], "scenario"),
        ([{"hint": "Oslo"}], "hint"),
        ([{"nums": [3, 4]}], "nums"),
        ([{"input": "x"}], "input"),
        ([{"Body": "Al has 3."}], "Body"),
        ([{"task": "Translate this to French"}], "task"),
        ([{"prompt": "Answer this."}], "question"),
        ([{"x": 1}, {"x": 2, "answer": "C"}], "x"),
    ],
)
def test_a_column_that_nothing_reads_is_refused_until_it_is_named(rows, column):
    rows = [CAPITAL | row for row in rows]
    with pytest.raises(InputError, match=f"row {len(rows)} has the column '{column}'"):
        read(rows)
    assert len(read(rows, ignore_columns=[column])) == len(rows)
    assert len(read(rows, lambda response, row: 0)) == len(rows)
    if column != "question":
        assert dict(read(rows, prompt=f"{{{column}}} {{question}}")[0].fields).keys() == {column}


@pytest.mark.parametrize("reply", ["It is Oslo.", "Oslo", r"Let me see: \boxed{B}"])
def test_a_whole_chats_solution_is_never_given_to_the_model(reply):
    (question,) = read([{"messages": turns("Capital?", reply), "answer": "B"}])
    assert (question.started_reply, question.later_turns) == ("", ())


def test_a_rejected_reply_is_no_gold():
    rows = [{"messages": turns(text, "5")} for text in ("2+3", "2+2")]
    rows[1]["messages"][1]["weight"] = 0
    rows.append({"question": "1+1", "response": "3", "correct": False})
    assert [q.text for q in read(rows)] == ["2+3"]


def test_a_misspelt_column_in_the_prompt_is_refused_and_other_braces_stay():
    row, text = CAPITAL | {"context": "C"}, "{question} {x} {your answer} {answer} {result}"
    with pytest.raises(InputError, match=r"names \{contxt\}"):
        read([row], prompt="{contxt} {question}")
    assert read([row], prompt=text, ignore_columns=["result"])[0].fields == ()


def test_rows_that_are_all_rendered_already_are_refused():
    ours = tokenizers_for("qwen2_5")[0]
    questions = read([{"prompt": f"<|im_start|>user\n{n}", "answer": n} for n in range(2)])
    with pytest.raises(InputError, match="already rendered"):
        Task.of_all(questions, ours, Data())
    (ids, _) = Task.of_all(questions, ours, Data(chat=False, control_tokens=True)).prompts
    assert ids == ours.backend.encode("<|im_start|>user\n0").ids


@pytest.mark.parametrize("common", ["a", "b", "c", "d", "e", "f"])
def test_at_most_a_fifth_of_the_rows_are_lost_to_holding_out(common):
    texts = [common] * 91 + [f"other {n}" for n in range(9)]
    training, sets = split_questions(Data(), source=[{"question": x, "answer": 1} for x in texts])
    assert (len(training), len(sets[UNNAMED])) == (98, 2)


@pytest.mark.parametrize("delimiter", [",", ";", "|", ", "])
@pytest.mark.parametrize(
    "lines",
    [
        ['"Hi there¦1', "b¦2", 'How long is 5"¦3'],
        ['"Add 5 and 95¦100', "", 'How long is 5"¦3'],
        ['a¦"one', "b¦two", 'c¦5"'],
        ['"Hi¦yes', "b¦no", '5"¦no'],
        ['"Hi¦1', "Cost of 2 at $50¦100", '5"¦3'],
    ],
)
def test_rows_between_two_stray_quotes_are_refused_with_both_lines(table, lines, delimiter):
    text = "\n".join(["question¦answer", *lines, "d¦4"]).replace("¦", delimiter)
    with pytest.raises(InputError, match="line 2 opens a quote that only line 4 closes"):
        table(text)
    assert len(table(text, as_written=True)) == 2


@pytest.mark.parametrize(
    "cell",
    [
        "One line\nand another",
        "The numbers are 3, 4\nWhat is the sum?",
        "First, this.\nThen, that.\nHow many?",
        "Roses are red,\nviolets are blue,\nhow many?",
        "It costs $1,000\nand f(x,y) = 2,500 more",
        "Add these:\n1,2\n3,4\nand stop",
    ],
)
def test_a_real_cell_of_several_lines_reads(table, cell):
    assert table(f'question,answer\n"{cell}",1\nb,2') == [(cell, "1"), ("b", "2")]
    assert table(f'answer,question\n1,"{cell}"\n2,b') == [(cell, "1"), ("b", "2")]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_gsm8k_saved_as_a_table_has_the_same_rows(gsm8k, tmp_path, delimiter):
    rows = list(map(json.loads, (gsm8k / "train.jsonl").read_text().splitlines()))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["question", "answer"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    found, expected = (read(x) for x in (tmp_path / "a.csv", gsm8k / "train.jsonl"))
    assert [(q.text, q.answer) for q in found] == [(q.text, q.answer) for q in expected]


@pytest.mark.parametrize(
    "gold",
    [
        *("2-Jan", "02. Jan", "Mar-04", "1/2/2024", "2027-01-02 00:00:00", "3:04", "03:04:00 AM"),
        *("1.1259E+15", "1,13E+15", "2,5", "€2,50", "2,5 kg", "1,125", "1.234,5"),
    ],
)
def test_a_gold_that_a_spreadsheet_may_have_changed_is_refused_unless_meant(table, gold):
    text = f"question;answer\nQ;1\nR;{gold}"
    for rewards in (None, lambda response, answer: 0, lambda completions, **row: [0]):
        with pytest.raises(InputError, match=r"line 3 .*spreadsheet.*Data\.as_written = True"):
            table(text, rewards=rewards)
    assert table(text, as_written=True)[1] == ("R", gold)
    assert table(json.dumps({"question": "R", "answer": gold}), "a.jsonl") == [("R", gold)]


@pytest.mark.parametrize("latex", [r"\frac{1}{2}", r"2\times3", r"\beta", r"x \ne 2", r"\nu"])
@pytest.mark.parametrize("column", ["question", "answer"])
def test_latex_with_one_backslash_is_refused_unless_meant(tmp_path, latex, column):
    text = json.dumps(CAPITAL | {column: "?"}).replace('"?"', f'"{latex}"')
    (tmp_path / "a.jsonl").write_text(f"\n{text}")
    status, _, errors = adaroll("data", tmp_path / "a.jsonl")
    command = latex[latex.index("\\") :].rstrip("{1}2 3")
    assert (status, f"line 2: '{column}' seems to hold {command} with" in errors) == (2, True)
    assert adaroll("data", tmp_path / "a.jsonl", "--as-written")[0] == 0
    with pytest.raises(InputError, match="single backslash"):
        read([json.loads(text)])


def test_a_gold_that_lost_only_one_of_its_backslashes_is_refused():
    with pytest.raises(InputError, match="single backslash"):
        read([CAPITAL | {"answer": "\frac{\\pi}{2}"}])


def test_code_is_not_taken_for_damaged_latex():
    assert read([CAPITAL | {"question": "lo = 0\nmid = 1\neq(a)\n\text = 2\n\to := 3"}])
