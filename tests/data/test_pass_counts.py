import json

import pytest

from adaroll_jax import InputError
from adaroll_jax.data.files.pass_counts import read_pass_counts

CLEAN = "id,successes,attempts\né,3,50\nb,0,8\n"


def read(tmp_path, content, name="counts.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [column.tolist() for column in read_pass_counts(str(tmp_path / name))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n,,\r\n\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(";3;", ";3,0;"),
        'Successes, by "question\n\n' + CLEAN,
        CLEAN.replace("successes,attempts", ' Successes , "ATTEMPTS"'),
        CLEAN.replace("\n", ",\n").replace("50", "50.0"),
        CLEAN.replace("é", '"two\nlines, quoted"'),
        CLEAN.replace("b,", "\ufeffid,successes,attempts\nb,"),
        CLEAN.replace("50", "5.000000000000000000e+01"),
        "failures,successes\n47,3\n8,0",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert read(tmp_path, content) == [[3, 0], [50, 8]]


def test_json_lines_and_a_runs_metrics(tmp_path):
    rows = [
        {"successes": 3, "attempts": 50},
        {"step": 1, "successes": [0, 1], "group_sizes": [8, 2]},
    ]
    assert read(tmp_path, "\n".join(map(json.dumps, rows)), "a.jsonl") == [[3, 0, 1], [50, 8, 2]]


def test_a_question_that_goes_on_in_the_next_step_counts_once(tmp_path):
    steps = [([7, 8, 9], [1, 0, 0], [1, 4, 1]), ([9, 7], [0, 1], [1, 2]), ([9], [1], [2])]
    names = ("question_ids", "successes", "group_sizes")
    rows = [dict(zip(names, step, strict=True), give_up_after=4) for step in steps]
    found = read(tmp_path, "\n".join(map(json.dumps, rows)), "a.jsonl")
    assert found == [[1, 0, 1, 1], [1, 4, 4, 2]]


def test_ungraded_rollouts_are_not_failures(tmp_path, caplog):
    step = {"successes": [7], "group_sizes": [8], "ungraded": 1}
    rows = [step, step | {"failures": [0]}, step | {"ungraded": 0}]
    assert read(tmp_path, "\n".join(map(json.dumps, rows)), "a.jsonl") == [[7, 7], [7, 8]]
    assert "1 steps with ungraded rollouts: a.jsonl line 1" in caplog.text


def test_a_question_with_no_attempt_is_left_out_and_named(tmp_path, caplog):
    assert read(tmp_path, CLEAN + "c,0,0\n") == [[3, 0], [50, 8]]
    assert "1 questions with no attempt: counts.csv line 4" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "c,9,8", "line 4 has 9 successes in only 8 attempts"),
        (CLEAN + "c,-1,8", "line 4: 'successes' must be a whole number"),
        (CLEAN + "c,0.25,8", "line 4: 'successes' must be a whole number"),
        (CLEAN + "c,,8", "line 4: 'successes' must be a whole number"),
        (CLEAN + "c,1,1.000", "line 4: 'attempts' must be a whole number"),
        (CLEAN + "c,1,1,000", "line 4 has 4 cells"),
        (CLEAN + "c,1", "line 4 has 2 cells"),
        (CLEAN + '"c,1,8\nd,1,8', "line 4 is not valid CSV"),
        (CLEAN + "Total,3,58", "line 4 is a total"),
        (CLEAN + "c,1,2\n,4,60", "line 5 is the total of the rows above"),
        ("a,1,8\n" + CLEAN, "line 1 looks like a row"),
        ("successes,failures,attempts\n1,2,4", "do not add up"),
        ("successes,attempts,attempts\n1,2,3", "names a column twice"),
        ("id,pass_rate\n1,0.5", "needs a header with 'successes' and 'attempts'"),
        ("successes,attempts\n", "holds no question"),
        ("", "needs a header"),
    ],
)
def test_a_broken_row_is_named(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_the_log_of_a_run_that_chose_its_questions_is_refused(tmp_path):
    row = {"group_sizes": [2], "successes": [1], "failures": [1], "in_play": 0.5}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match="line 1 is from a run that chose its questions"):
        read_pass_counts(str(tmp_path / "metrics.jsonl"))
