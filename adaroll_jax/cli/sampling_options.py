"""The options that `eval` and `difficulty` share: a model, a data set, and how to sample."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.references import is_reference
from adaroll_jax.cli import options

if TYPE_CHECKING:
    from adaroll_jax.config.config import Config
    from adaroll_jax.inference.evaluation import StandaloneEvaluation

USEFUL_SETTINGS = (
    *("Data.", "Sampling.", "Mesh.", "Run.seed", "Allocation.batch_size"),
    *("Model.dtype", "Model.attention", "Model.decode_tensor"),
)
REPLACED_BY_OPTIONS = ("Data.source", "Data.eval_source", "Data.eval_size")
HOW_TO_GIVE_REWARDS = (
    "Put them in a Python file, and give each as --reward NAME=MODULE:FUNCTION. "
    "The maths grader is adaroll_jax:grade."
)


def add_arguments(parser: argparse.ArgumentParser, default_split: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder or a run's folder")
    add(
        "--data",
        metavar="SOURCE",
        help="a hub name, a file or 'arithmetic' (default: the run's held_out.jsonl)",
    )
    add(
        "--reward",
        metavar="[NAME=]MODULE:FUNCTION",
        action="append",
        help="in place of the config's rewards; may be repeated",
    )
    add("--samples", metavar="K", type=int, required=True, help="rollouts for each question")
    add("--limit", metavar="N", type=int, help="take only N questions, always the same ones")
    options.add_columns(parser, default_split)
    options.add_step(parser)
    add(
        "--config",
        help="a preset or .gin file for the prompt, sampling and reward (default: a run's own)",
    )
    add("--max-new-tokens", metavar="T", type=int, help="as Sampling.max_new_tokens")
    add("--temperature", metavar="T", type=float, help="as Sampling.temperature; 0 is greedy")
    add("--seed", metavar="S", type=int, help="as Run.seed")
    options.add_gin_param(parser, "Sampling.top_p = 0.95")
    add("--json", action="store_true", help="print one JSON object")


def evaluation(arguments: argparse.Namespace) -> "StandaloneEvaluation":
    """Reads and checks every input."""
    from adaroll_jax.config.components import Objects
    from adaroll_jax.inference.stored_evaluation import evaluation_of_rows
    from adaroll_jax.runs.stored_model import find_run, open_stored

    options.require_at_least(arguments, samples=1, limit=1)
    run = find_run(arguments.model)
    config = _config(arguments, is_a_run=run is not None)
    source, objects = arguments.data, Objects(rewards=_rewards(arguments.reward))
    if source is None:
        if run is None or not run.held_out.exists():
            raise InputError(f"{arguments.model} stores no held-out rows: give them with --data")
        source = run.held_out_rows()
    return evaluation_of_rows(
        open_stored(config, run, arguments.step),
        config,
        run,
        source,
        objects,
        how_to_give=HOW_TO_GIVE_REWARDS,
        samples=arguments.samples,
        temperature=arguments.temperature,
        prefer=arguments.default_split,
        split=arguments.split,
        limit=arguments.limit,
    )


def _rewards(given: list[str] | None) -> dict[str, str] | None:
    rewards = {}
    for text in given or []:
        name, _, reference = text.rpartition("=")
        name = name or reference.rpartition(":")[2]
        if not is_reference(reference) or name in rewards:
            raise InputError(f"--reward must be NAME=MODULE:FUNCTION, each name once, not {text!r}")
        rewards[name] = reference
    return rewards or None


def _config(arguments: argparse.Namespace, is_a_run: bool) -> "Config":
    from adaroll_jax.config.gin_loader import load_config, override_config
    from adaroll_jax.runs.stored_model import stored_config

    config = stored_config(arguments.model)
    if arguments.config:
        config = dataclasses.replace(
            load_config(arguments.config), model=config.model, mesh=config.mesh
        )
    flags = {
        "Sampling.max_new_tokens": arguments.max_new_tokens,
        "Sampling.temperature": arguments.temperature or None,
        "Run.seed": arguments.seed,
        **{f"Data.{name}": getattr(arguments, name) for name in options.COLUMNS},
    }
    config = config.replace({name: value for name, value in flags.items() if value is not None})
    before, changed = config.bindings(), override_config(config, arguments.gin_param)
    # A run's base model may have moved. Any other model is the one that MODEL names.
    useful = (*USEFUL_SETTINGS, "Model.source") if is_a_run else USEFUL_SETTINGS
    for name, value in changed.bindings().items():
        if value != before[name] and (name in REPLACED_BY_OPTIONS or not name.startswith(useful)):
            raise InputError(f"{name} plays no part here: see --help for the data and the samples")
    if changed.sampling.temperature != config.sampling.temperature:
        return changed.replace({"Run.eval_temperature": None})  # the one that was asked for holds
    return changed
