import json

import pytest

from tests.cli.commands import adaroll


def test_data_prints_what_was_read_and_counts_the_rest_aloud(tmp_path):
    (tmp_path / "a.csv").write_text("Task;Gold\nA;007\nB;\n\x1b[2J;#### 1,080\n")
    status, output, errors = adaroll("data", tmp_path / "a.csv", "--question-column", "task")
    rows = [{"question": "A", "answer": "007"}, {"question": "\x1b[2J", "answer": "1,080"}]
    assert (status, list(map(json.loads, output.splitlines()))) == (0, rows)
    assert "\x1b" not in output
    assert "Left out 1 rows with an empty question or answer: a.csv line 3" in errors


def differs(response, answer):
    return response != answer


def test_grade_gives_the_same_rows_with_a_reward(tmp_path):
    lines = [
        '{"id": 1.50, "more": {"a": [1e400, true, null]}, "response": "It is 7.", "answer": 7',
        r'{"response": "\\boxed{\\sqrt{8}}", "answer": "2\\sqrt{2}"',
        '{"Response": "18", "Answer": "9 + 9 = 18\\n#### 19"',
        '{"response": "0", "answer": ""',
    ]
    (tmp_path / "a.jsonl").write_text("".join(f"{line}}}\n" for line in lines))
    status, output, errors = adaroll("grade", tmp_path / "a.jsonl")
    expected = [f'{x}, "reward": {r}}}' for x, r in zip(lines, [1, 1, 0, "null"], strict=True)]
    assert (status, output.splitlines()) == (0, expected)
    assert "1 rows have no answer or no grade: a.jsonl line 4" in errors

    _, output, _ = adaroll("grade", tmp_path / "a.jsonl", "--reward", f"{__name__}:differs")
    assert [json.loads(line)["reward"] for line in output.splitlines()] == [1, 1, 1, None]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["grade", "a.jsonl"], "line 2 must have one 'response' field"),
        (["grade", "a.jsonl", "--deadline", "0"], "_seconds = 0.0: Input should be greater than 0"),
        (["grade", "absent.jsonl"], "there is no file"),
        (["data", "a.jsonl"], "line 1 must have one 'question' field"),
        (["data", "arithmetic", "--split", "test"], "must be one of train"),
    ],
)
def test_bad_input_exits_2_and_prints_no_row(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"response": "1", "answer": "1"}\n{"answer": "1"}\n')
    status, output, errors = adaroll(*words)
    assert (status, output) == (2, "")
    assert cause in errors


def test_strict_grading_reads_only_a_marked_answer(tmp_path):
    (tmp_path / "a.csv").write_text("response,answer\nShe has 7.,7\nAnswer: 7,7\n")
    outputs = [adaroll("grade", tmp_path / "a.csv", *flags)[1] for flags in ([], ["--strict"])]
    rewards = [[json.loads(line)["reward"] for line in x.splitlines()] for x in outputs]
    assert rewards == [[1, 1], [0, 1]]
