import pytest

from adaroll_jax import Beta, Config, Data, InputError, Mixture
from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.config.idle_settings import idle_settings
from adaroll_jax.config.presets import preset_names


@pytest.mark.parametrize(
    "preset",
    ["tiny", "smollm2-arithmetic", "smollm2-gsm8k", "llama3.2-3b-gsm8k", "llama3.2-3b-math"],
)
@pytest.mark.parametrize("twin", ["", "-curriculum"])
def test_a_presets_config_file_gives_the_same_config(preset, twin, tmp_path):
    config = load_config(preset + twin)
    assert config.allocation.strategy == ("curriculum" if twin else "auto")
    config.allocation.allocator_class()
    assert config.allocation.budget == load_config(preset).allocation.budget
    assert idle_settings(config) == {}
    (tmp_path / "config.gin").write_text(config.to_gin())
    assert preset + twin in preset_names()
    assert load_config(str(tmp_path / "config.gin")) == config != Config()


def test_a_mixture_survives_a_config_file(tmp_path):
    config = load_config("tiny", ["Allocation.prior = ([1, 2], [(0.3, 4), (5, 0.7)])"])
    assert config.allocation.prior == Mixture([1, 2], [Beta(0.3, 4), Beta(5, 0.7)])
    (tmp_path / "config.gin").write_text(config.to_gin())
    assert load_config(str(tmp_path / "config.gin")) == config


def test_any_text_survives_a_config_file(tmp_path):
    config = Config(data=Data(prompt="{question}\n'a' \"b\" \\boxed{} %c @d # é\u2028\r"))
    (tmp_path / "config.gin").write_text(config.to_gin(), "utf-8")
    assert load_config(str(tmp_path / "config.gin")) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_includes_macros_blocks_and_overrides(tmp_path, encoding):
    (tmp_path / "base.gin").write_text("include 'tiny.gin'\nRun.steps = %STEPS\nSTEPS = 1")
    text = "include 'base.gin'\r\nAllocation:\r\n  waves = 2  # é\r\n  prior = (1, 2)\r\n"
    (tmp_path / "mine.gin").write_bytes(text.encode(encoding))
    config = load_config(str(tmp_path / "mine.gin"), ["STEPS = 7", "Allocation.waves=3"])
    assert (config.run.steps, config.allocation.waves) == (7, 3)
    assert config.allocation.prior == Beta(1, 2)
    assert config.warm_start == load_config("tiny").warm_start


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Run.stpes = 1", "line 2: .*Did you mean 'steps'"),
        ("run.steps = 1", "Did you mean Run.steps"),
        ("Rnu.stpes = 1", "Did you mean 'Run'"),
        ("Run.max_steps = 1", "TRL's name. Here it is Run.steps"),
        ("Run.learning_rate = 1", "Did you mean Optimizer.learning_rate"),
        ("Model.remat = false", "not one number, quoted text, True, False"),
        ("steps = 1", "nothing uses the macro %steps.* Did you mean Run.steps"),
        ("mine = 1", "nothing uses the macro %mine.* Class.setting"),
        ("Data.source = train.jsonl", "line 2: .*text in quotes"),
        ("Run.steps = (1,", "mine.gin"),
        ("Run.steps = %N", "%N has no value"),
        ("Run.steps = @print()", "reference"),
        ("eval/Run.steps = 1", "scopes"),
        ("import os", "imports"),
        ("include 'mine.gin'", "includes itself"),
        ("include 'absent.gin'", "no config file"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "mine.gin").write_text(f"# mine\n{line}\n")
    with pytest.raises(InputError, match=cause):
        load_config(str(tmp_path / "mine.gin"))
