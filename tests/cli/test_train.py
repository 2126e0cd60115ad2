import json
import shutil

import pytest

from tests.cli.commands import adaroll
from tests.quick_runs import contents, quick_settings


def run(config, folder, settings):
    options = [word for setting in settings for word in ("--gin_param", setting)]
    return adaroll("train", config, "--workdir", folder, *options)


@pytest.fixture(scope="module")
def finished(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run("tiny", folder, quick_settings(llama_folder))


def test_prints_accuracy_before_and_after(finished):
    folder, (status, output, errors) = finished
    rows = list(map(json.loads, (folder / "eval.jsonl").read_text().splitlines()))
    assert status == 0
    assert f"before  pass@1 {rows[0]['pass@1']:.3f}" in output
    assert f"after   pass@1 {rows[-1]['pass@1']:.3f}" in output
    assert "Step 2: pass@1" in errors


def test_a_run_accepts_its_own_config_file(finished):
    folder, (_, output, _) = finished
    status, again, errors = run(folder / "config.gin", folder, [])
    assert (status, again, "Already at step 4" in errors) == (0, output, True)
    assert again.startswith(f"The run in {folder} is at step 4\n")


@pytest.mark.parametrize("existing", [True, False], ids=["existing", "new"])
@pytest.mark.parametrize(
    ("config", "setting", "cause"),
    [
        ("tiny", "Run.stpes = 5", "Did you mean 'steps'?"),
        ("tiny", "Allocation.min_group = 9", "budget of 32 rollouts"),
        ("tiny", "Allocation.max_group = 7", "budget of 32 rollouts"),
        ("tiny", "Allocation.utility = 'absent:mine'", "'absent:mine' cannot be imported"),
        ("tiny", "Data.source = 'data/absent.jsonl'", "there is no file 'data/absent.jsonl'"),
        ("tiny", "Data.eval_source = 'absent.jsonl'", "there is no file 'absent.jsonl'"),
        ("tiny", "Data.source = '~data/absent.jsonl'", "there is no file '~data/absent.jsonl'"),
        ("tiny", "Model.source = './absent'", "'./absent' cannot be loaded"),
        ("tiny", "Model.source = 'HuggingFaceTB/no-such-model'", "hub did not supply it"),
        ("tiny", "Sampling.max_new_tokens = 5000", "2048 positions"),
        ("tiny", "Mesh.tensor = 2", "number of devices"),
        ("tiy", "Run.steps = 5", "Did you mean 'tiny'?"),
        ("absent.gin", "Run.steps = 5", "no config file 'absent.gin'"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(
    finished, llama_folder, tmp_path, existing, config, setting, cause
):
    if existing:
        shutil.copytree(finished[0], tmp_path / "run")
    before = contents(tmp_path)
    status, output, errors = run(config, tmp_path / "run", quick_settings(llama_folder, setting))
    assert (status, output) == (2, "")
    message = errors.splitlines()[-1]
    assert cause in message
    assert len(message) < 600
    assert contents(tmp_path) == before
