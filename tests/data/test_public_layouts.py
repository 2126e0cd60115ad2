"""Rows in the forms of public data sets, which give the right chat and gold or a refusal."""

import dataclasses

import pytest

from adaroll_jax import InputError
from tests.data import test_demonstrations
from tests.data.templates import tokenizers_for
from tests.data.test_demonstrations import SYSTEM, schema, turns
from tests.data.test_whole_rows import read

SUM, RIGHT, WRONG = "What is 2 plus 3?", r"We add, and get \boxed{5}.", r"It is \boxed{6}."
GOOD = {"question": "1+1?", "answer": "2"}


def shown(rows, **settings):
    """Each demonstration's prompt and what is learnt, as text."""
    found = test_demonstrations.read(rows, **settings).training
    return [(bytes_of(x.prompt), bytes_of(x.tokens[x.mask].tolist())) for x in found]


def bytes_of(tokens):
    return test_demonstrations.Tokenizer.of_bytes().decode_reply(tokens)


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        ([{"prompt": SUM, "completion": RIGHT, "label": 1}], {}, "a verdict on 'completion'"),
        (
            [{"question": "Is it prime?", "number": n, "answer": x} for n, x in ((7, 1), (8, 0))],
            {},
            "column 'number'",
        ),
        ([{"prompt": SUM, "answer": 5, "messages": [SYSTEM, *turns(SUM)]}], {}, "'messages'"),
        ([{"prompt": turns(SUM, RIGHT), "answer": 5}], {}, "holds the answer already"),
        ([{"question": str(turns(SUM)), "answer": 5}], {}, "written out as text"),
        ([{"question": "Which?", "A": "Oslo", "B": "Bergen", "answer": "Oslo"}], {}, "column 'A'"),
        ([{"question": SUM, "ground_truth": '{"target": 5}'}], {}, "written out as text"),
        (
            [{"question": "He", "endings": ["sat", "ran", "fell"], "label": "2"}],
            {"prompt": "{question}\n{endings}"},
            "looks like an index into 'endings'",
        ),
    ],
)
def test_a_row_that_would_be_misread_is_refused(rows, settings, cause):
    with pytest.raises(InputError, match=cause):
        read(rows, **settings)


@pytest.mark.parametrize(
    "row",
    [
        {"question": SUM, "response": WRONG, "reward": 0.0},
        {"question": SUM, "response": WRONG, "correctness": False},
        {"question": SUM, "solution": WRONG, "is_correct": False},
        {"messages": turns(SUM, WRONG), "weight": 0},
    ],
)
def test_a_reply_that_is_marked_as_wrong_gives_no_gold(row):
    assert [question.answer for question in read([GOOD, row])] == ["2"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": SUM, "solution": RIGHT, "acc": 0},
        {"query": SUM, "response": "We add.\n#### 5\nThe answer is: 5"},
        {"problem": SUM, "answer": 5, "messages": turns(SUM, RIGHT)},
        {"messages": turns(SUM, "Sure! It is five."), "answer": 5},
    ],
)
def test_a_row_gives_its_question_and_its_gold_and_nothing_more(row):
    assert [(x.text, x.started_reply, x.answer) for x in read([row])] == [(SUM, "", "5")]


def test_a_question_may_come_from_two_sources_with_two_answers():
    rows = [GOOD | {"source": "a"}, GOOD | {"source": "b", "answer": "2.0"}]
    assert len(read([*rows, {"question": SUM, "answer": 5}])) == 3


def test_json_is_plain_text_in_a_prompt_and_in_the_gold_of_a_users_reward():
    row = {"prompt": '{"a": 1} is this JSON?', "ground_truth": '{"func_name": "yes"}'}
    (question,) = read([row], lambda response, answer: 0)
    assert (question.text, question.answer) == tuple(row.values())


def test_a_requests_system_prompt_and_tools_go_with_its_messages():
    body = {"system": "In French.", "messages": turns(SUM), "tools": [schema("add", "a")]}
    (question,) = read([{"body": body, "answer": 5}], question_column="body.messages")
    assert [turn.content for turn in question.earlier_turns] == ["In French."]
    assert question.template_kwargs["tools"] == body["tools"]


@pytest.mark.parametrize("column", ["reward_score", "acc", "verified", "helpfulness"])
def test_a_demonstration_with_a_score_is_refused(column):
    with pytest.raises(InputError, match=f"column '{column}'"):
        shown([{"prompt": SUM, "response": "6", column: 0}])


def test_demonstrations_of_one_instruction_need_what_it_is_about():
    rows = [{"instruction": "Translate", "word": x, "output": y} for x, y in ("ab", "cd")]
    with pytest.raises(InputError, match="column 'word'"):
        shown(rows)
    assert [x for x, _ in shown(rows, prompt="{question} {word}")] == ["Translate a", "Translate c"]


def test_a_named_answer_beside_a_reply_is_a_choice_that_either_remedy_settles():
    rows, named = (
        [{"question": SUM, "response": WRONG, "mended": RIGHT}],
        {"answer_column": "mended"},
    )
    with pytest.raises(InputError, match="in 'response' or in 'mended'"):
        shown(rows, **named)
    assert shown(rows, **named, ignore_columns=["response"]) == [(SUM, RIGHT)]
    assert shown(rows, **named, ignore_columns=["mended"]) == [(SUM, WRONG)]
    assert shown([{"question": SUM, "response": RIGHT, "mended": "5"}], **named) == [(SUM, RIGHT)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": SUM, "completion": turns(SUM, RIGHT)},
        {"messages": turns(SUM, RIGHT), "parallel_tool_calls": False},
    ],
)
def test_a_demonstration_is_its_question_once_and_its_reply(row):
    assert shown([row]) == [(SUM, RIGHT)]


def test_thinking_that_the_template_strips_from_a_replys_text_is_refused():
    tokenizer = tokenizers_for("qwen2_5")[0]
    stripping = "{{ m.role }}:{{ m.content.split('</think>')[-1] }}<|im_end|>"
    template = f"{{% for m in messages %}}{stripping}{{% endfor %}}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    rows = [{"messages": turns(SUM, "<think>hm</think>5")}]
    with pytest.raises(InputError, match="which the model's chat template leaves out"):
        test_demonstrations.read(rows, dataclasses.replace(tokenizer, chat_template=template))
