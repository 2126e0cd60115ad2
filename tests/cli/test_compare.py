import html.parser
import json
import shutil

import numpy as np
import pytest

from adaroll_jax.runs.folder import RunFolder
from tests.cli.commands import adaroll, without_pictures
from tests.quick_runs import contents, quick_settings


@pytest.fixture(scope="module")
def compared(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    for name in ("uniform", "adaroll"):
        lines = quick_settings(llama_folder, f"Allocation.strategy = {name!r}")
        (folder / f"{name}.gin").write_text("\n".join(["include 'tiny'", *lines]))
    command = ["compare", folder / "uniform.gin", folder / "adaroll.gin", "--seeds", 2]
    command += ["--workdir", folder / "runs", "--gin_param", "Run.steps = 2"]
    status, output, errors = adaroll(*command, "--json")
    assert status == 0, errors
    return folder / "runs", command, json.loads(output)


def test_compare_pairs_the_runs_and_repeats_none(compared):
    runs, command, summary = compared
    last = {
        name: [
            RunFolder(runs / name / f"seed-{k}").evaluations.rows()[-1]["pass@1"] for k in (0, 1)
        ]
        for name in ("uniform", "adaroll")
    }
    arm = summary["arms"]["adaroll"]
    assert arm["pass@1_by_seed"] == last["adaroll"]
    assert arm["pass@1_difference"]["mean"] == pytest.approx(
        np.mean(last["adaroll"]) - np.mean(last["uniform"])
    )
    assert arm["rollouts"] == 64

    before = contents(runs)
    status, output, _ = adaroll(*command)
    assert (status, contents(runs)) == (0, before)
    assert [line.split()[0] for line in output.splitlines()[:3]] == ["arm", "uniform", "adaroll"]
    assert "adaroll is undecided against uniform" in output
    assert max(map(len, output.splitlines())) <= 100


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--seeds", 0], "--seeds must be 1 or more"),
        (["--seeds", 10**30], "seeds must be from 1 to 1000"),
        (["--target", 60], "target must be from 0 to 1"),
        (["--learning-rates", 1e-3, 0.001], "two learning rates or more"),
        (["--learning-rates", 1e-3, "nan"], "must be a number above 0, not nan"),
        (["--tuning-seeds", 3], "--tuning-seeds needs --learning-rates"),
        (["--learning-rates", 1, 2, "--first-seed", 1_000_001], "1000001 is kept for tuning"),
        (["--gin_param", "Run.eval_every = 0"], "never evaluates"),
        (["--gin_param", "Run.steps = 1"], "has run for 2 steps"),
        (["--gin_param", "Run.rollouts = 32"], "has run for 2 steps"),
        (["--gin_param", "Objective.kl = 1"], "Objective.kl = 0.0"),
    ],
)
def test_a_comparison_that_would_mislead_is_refused(compared, more, cause):
    status, _, errors = adaroll(*compared[1], *more)
    assert status == 2
    assert cause in errors


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_is_self_contained_and_keeps_text_as_text(compared, tmp_path):
    runs = shutil.copytree(compared[0], tmp_path / "runs")
    hostile = "</td><script>alert(1)</script> {{ 7 * 7 }} $\\frac$"
    (runs / "adaroll").rename(runs / "<i>$\\x$")
    sample = {"step": 2, "question": hostile, "answer": "1", "response": hostile, "reward": 0}
    for seed in (0, 1):
        folder = RunFolder(runs / "uniform" / f"seed-{seed}")
        folder.samples.append(sample)
        folder.training_samples.append(sample | {"rewards": {hostile: 1, "other": None}})
        unsolved = json.loads(folder.never_solved.read_text())
        unsolved["questions"][0] |= {"origin": hostile, "question": hostile, "answer": hostile}
        folder.never_solved.write_text(json.dumps(unsolved))
    assert adaroll("report", runs, "--out", tmp_path / "page.html")[0] == 0
    page = Page(tmp_path / "page.html")
    assert page.text.count(hostile) == 7
    assert not {"script", "i", "link"} & page.tags
    assert {source[:18] for source in page.sources} == {"data:image/svg+xml"}
    assert {"pass@1 against time", "Gradient norm", "Beliefs over time"} < set(page.text)
    assert page.text.index("uniform") < page.text.index("<i>$\\x$")  # the baseline is still first


def test_the_report_averages_only_finished_seeds_of_one_config(compared, tmp_path):
    runs = shutil.copytree(compared[0], tmp_path / "runs")
    record = runs / "adaroll" / "seed-1" / "run.json"
    record.write_text(record.read_text().replace('"Run.steps": 2', '"Run.steps": 3'))
    with without_pictures():
        assert adaroll("report", runs, "--out", tmp_path / "page.html")[0] == 0
    text = Page(tmp_path / "page.html").text
    assert [text[text.index(arm, text.index("seeds")) + 1] for arm in ("uniform", "adaroll")] == [
        "2",
        "1",
    ]
    assert "adaroll (seed 1, at step 2)" in "".join(text)

    record.write_text(record.read_text().replace('"Objective.kl": 0.0', '"Objective.kl": 0.1'))
    status, _, errors = adaroll("report", runs, "--out", tmp_path / "page.html")
    assert (status, "differ in Objective.kl" in errors) == (2, True)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("uniform/seed-0/never_solved.json", '{"format_version": 1, "step": "2"}'),
        ("uniform/seed-0/never_solved.json", '{"format_version": 2}'),
        ("uniform/seed-0/beliefs.jsonl", '{"step": 1}\n'),
        ("tuning.json", "[]"),
        ("tuning.json", '{"format_version": 1, "arms": []}'),
    ],
)
def test_the_report_names_a_damaged_file(compared, tmp_path, file, text):
    runs = shutil.copytree(compared[0], tmp_path / "runs")
    (runs / file).write_text(text)
    status, _, errors = adaroll("report", runs, "--out", tmp_path / "page.html")
    assert (status, file in errors) == (2, True)


def test_the_report_reads_a_run_of_format_1_and_refuses_an_empty_folder(tmp_path, request):
    stored = request.config.rootpath / "tests/training/format_1/run"
    assert adaroll("report", stored, "--out", tmp_path / "page.html")[0] == 0
    assert Page(tmp_path / "page.html").sources
    status, _, errors = adaroll("report", tmp_path, "--out", tmp_path / "other.html")
    assert (status, "holds no run" in errors) == (2, True)
