import optax
import pytest

from adaroll_jax import Config, InputError, compare
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.study.arm import Arm
from adaroll_jax.study.run_log import RunLog
from adaroll_jax.study.tuning import FIRST_TUNING_SEED, tune
from adaroll_jax.study.wording import tuning_results
from adaroll_jax.training.health import CannotLearn
from tests.cli.commands import adaroll, without_pictures
from tests.quick_runs import contents, quick_config


def test_each_arm_gets_the_rate_with_its_best_mean_and_a_rate_may_fail(tmp_path, monkeypatch):
    accuracies = {  # by rate, for seeds 0 and 1
        "steady": {1: (0.9, 0.1), 2: (0.6, 0.6), 3: None, 4: None},
        "graded": {1: (0, 0), 2: (0, 0), 3: (0, 0)},
    }

    def run(arm, seed, *_):
        rate = arm.config.optimizer.learning_rate
        if not (found := accuracies[arm.name.partition("@")[0]][rate]):
            raise CannotLearn("the gradient was not finite")
        return RunLog({}, [], [{"pass@1": found[seed - FIRST_TUNING_SEED], "reward": rate}], [])

    monkeypatch.setattr(Arm, "run", run)
    arms = [Arm(name, Config(), {}) for name in accuracies]
    (_, *rows), note = tuning_results(tune(arms, [3, 1, 2], 2, [0], tmp_path))
    assert rows == [
        ["steady", "0.500", "0.600", "failed", "2"],
        ["graded", "0.000", "0.000", "0.000", "3"],
    ]
    assert note.endswith("1000001. The highest rate was best for graded, so try one beyond it.")
    with pytest.raises(InputError, match="steady cannot learn at any"):
        tune(arms[:1], [3, 4], 1, [0], tmp_path)


@pytest.mark.usefixtures("scripted", "unsaved")
def test_every_arm_is_tuned_alike_and_reported_on_other_seeds(llama_folder, tmp_path):
    config = quick_config(llama_folder, "Run.steps = 1", "Allocation.strategy = 'uniform'")
    arms = {"a": config, "b": config.replace({"Allocation.group_size": 4})}
    options = {"seeds": 1, "learning_rates": [0.5, 0.25], "tuning_seeds": 1}
    comparison = compare(arms, tmp_path, **options)

    def trained(pattern):
        configs = [RunFolder(path).config() for path in tmp_path.glob(pattern)]
        return {(x.allocation.group_size, x.optimizer.learning_rate, x.run.seed) for x in configs}

    (seed,) = comparison["tuning"]["seeds"]
    assert trained("tuning/*/seed-*") == {(g, x, seed) for g in (8, 4) for x in (0.25, 0.5)}
    assert trained("*/seed-*") == {(8, 0.25, 0), (4, 0.25, 0)}  # a script ties at every rate
    assert (list(comparison["arms"]), seed != 0) == (["a", "b"], True)
    assert "The lowest rate was best for a, b" in " ".join(repr(comparison).split())

    with without_pictures():
        assert adaroll("report", tmp_path, "--out", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert ("<th>pass@1 at 0.5</th>" in page, "a@0.5" in page) == (True, False)


def test_an_optimiser_that_ignores_the_rate_is_refused_before_any_run(llama_folder, tmp_path):
    config = quick_config(llama_folder)
    arms = {"a": config, "b": (config, {"optimizer": optax.sgd(0.1)})}
    with pytest.raises(InputError, match="b's optimiser already holds its learning rate"):
        compare(arms, tmp_path, learning_rates=[1e-3, 1e-4])
    assert not contents(tmp_path)
