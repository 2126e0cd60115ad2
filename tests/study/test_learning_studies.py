"""The harness and the arms of experiments/learning."""

import sys

import pytest

from experiments.learning import __main__ as command
from experiments.learning import paper, studies
from tests.quick_runs import quick_config

STUDIES = studies.STUDIES | paper.STUDIES


@pytest.mark.parametrize("name", STUDIES)
def test_a_studys_arms_differ_and_spend_the_same_rollouts(name, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    study = STUDIES[name]
    configs = {arm: study.config(arm) for arm in study.arms}
    assert len({x.to_gin() for x in configs.values()}) == len(study.arms)
    spent = {arm: x.run.rollouts or x.run.steps * x.allocation.budget for arm, x in configs.items()}
    usual = spent[study.arms[0]]
    assert spent == {arm: usual * (2 if arm == "uniform-16" else 1) for arm in study.arms}


def test_a_study_is_run_stored_and_printed_again(
    llama_folder, tmp_path, monkeypatch, capsys, scripted, unsaved
):
    settings = quick_config(llama_folder, "Run.steps = 1").bindings()
    study = studies.Study("tiny", settings, ["uniform-8", "uniform-4", "auto"], seeds=1)
    monkeypatch.setitem(studies.STUDIES, "small", study)
    monkeypatch.setattr(command, "RESULTS", tmp_path / "results")
    printed = []
    for words in (["small", "--workdir", str(tmp_path)], []):
        monkeypatch.setattr(sys, "argv", ["learning", *words])
        command.main()
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    headings = [line for line in printed[0].splitlines() if line.startswith("#")]
    assert headings == ["# small, against uniform-8", "# small, against uniform-4"]
