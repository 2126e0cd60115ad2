"""What `eval` and `difficulty` share: a model's graded rollouts on a data set."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from adaroll_jax.checks import InputError
from adaroll_jax.cli import options

if TYPE_CHECKING:
    from adaroll_jax.config.config import Config
    from adaroll_jax.sampling.rollouts import Rollouts

logger = logging.getLogger(__name__)

MOST_SAMPLES = 4096
USEFUL_SETTINGS = (
    *("Sampling.", "Mesh.", "Model.dtype", "Run.seed", "Allocation.batch_size", "Data.prompt"),
    *("Data.chat", "Data.max_prompt_tokens", "Data.reward", "Data.grading_"),
    *("Data.question_column", "Data.answer_column"),
)


def add_arguments(parser: argparse.ArgumentParser, default_split: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder or a run's folder")
    add("--data", metavar="SOURCE", required=True, help="a hub name, a file or 'arithmetic'")
    add("--samples", metavar="K", type=int, required=True, help="rollouts for each question")
    add("--limit", metavar="N", type=int, help="take only N questions, always the same ones")
    options.add_columns(parser, default_split)
    add("--step", metavar="S", type=int, help="a run's checkpoint (default: the latest)")
    add(
        "--config",
        help="a preset or .gin file for the prompt, sampling and reward (default: a run's own)",
    )
    add("--max-new-tokens", metavar="T", type=int, help="as Sampling.max_new_tokens")
    add("--temperature", metavar="T", type=float, help="as Sampling.temperature")
    add("--seed", metavar="S", type=int, help="as Run.seed")
    options.add_gin_param(parser, "Sampling.top_p = 0.95")
    add("--json", action="store_true", help="print one JSON object")


class Sampled:
    """Making one reads and checks every input."""

    def __init__(self, arguments: argparse.Namespace, default_split: str) -> None:
        options.require_at_least(arguments, samples=1, limit=1)
        if arguments.samples > MOST_SAMPLES:
            raise InputError(f"--samples must be at most {MOST_SAMPLES}, not {arguments.samples}")

        from adaroll_jax.runs.stored_model import find_run, open_stored
        from adaroll_jax.sampling.generator import Generator
        from adaroll_jax.tasks.layouts import Columns
        from adaroll_jax.tasks.reward import make_verifier
        from adaroll_jax.tasks.sources import read_split
        from adaroll_jax.tasks.splits import sample_of
        from adaroll_jax.tasks.task import Task

        self.config = config = _config(arguments)
        self._samples = arguments.samples
        columns = Columns(config.data.question_column, config.data.answer_column)
        questions = read_split(arguments.data, columns, arguments.split, prefer=default_split)
        if arguments.limit:
            questions = sample_of(questions, arguments.limit)
        options.find_user_modules(config.data.reward)
        self._verifier = make_verifier(config.data)
        self._model = open_stored(config, find_run(arguments.model), arguments.step)
        self.task = Task.encode(questions, self._model.tokenizer, config.data)

        # A batch ends with its slots emptying, so it should hold several pools' worth.
        slots = min(config.sampling.slots, len(self.task) * self._samples)
        batch_size = max(config.allocation.batch_size, min(4 * slots // self._samples, slots))
        self._generator = Generator(
            self._model,
            dataclasses.replace(config.sampling, slots=slots),
            self.task.prompts,
            batch_size=min(batch_size, len(self.task)),
        )
        self.faults: dict[str, float] = {}  # known once all the batches are in

    def batches(self, *, until_success: bool = False) -> Iterator["Rollouts"]:
        import numpy as np

        from adaroll_jax.progress import CUT_OFF_WARNING, Progress
        from adaroll_jax.tasks.reward import closing, timeouts

        total = cut_off = ungraded = 0
        with Progress() as progress, closing(self._verifier):
            for batch in self._generator.evaluate(
                self._model.load_params(),
                self.task,
                self._verifier,
                self._samples,
                self.config.run.seed,
                progress,
                until_success=until_success,
            ):
                total += len(batch.outcome)
                cut_off += int((~batch.stopped).sum())
                ungraded += int(np.isnan(batch.outcome).sum())
                yield batch
        late = timeouts(self._verifier)
        self.faults = {"cut_off": cut_off / total, "ungraded": ungraded, "grading_timeouts": late}
        if cut_off / total >= CUT_OFF_WARNING:
            logger.warning(
                "--max-new-tokens cut off %.0f%% of the rollouts.", 100 * cut_off / total
            )
        if ungraded or late:
            logger.warning("%d rollouts had no grade, and %d passed the deadline.", ungraded, late)


def _config(arguments: argparse.Namespace) -> "Config":
    from adaroll_jax.config.config import Config
    from adaroll_jax.config.gin_loader import load_config, override_config
    from adaroll_jax.runs.stored_model import find_run, stored_config

    config = stored_config(arguments.model)
    if arguments.config:
        config = dataclasses.replace(load_config(arguments.config), model=config.model)
    flags = {
        "Sampling.max_new_tokens": arguments.max_new_tokens,
        "Sampling.temperature": arguments.temperature,
        "Run.seed": arguments.seed,
        "Data.question_column": arguments.question_column,
        "Data.answer_column": arguments.answer_column,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    config = Config.from_bindings(config.bindings() | given)
    changed = override_config(config, arguments.gin_param)
    # A run's base model may have moved. Any other model is the one that MODEL names.
    useful = (*USEFUL_SETTINGS, "Model.source") if find_run(arguments.model) else USEFUL_SETTINGS
    for name, value in changed.bindings().items():
        if value != config.bindings()[name] and not name.startswith(useful):
            raise InputError(f"{name} plays no part here: see --help for the data and the samples")
    return changed
