"""Serve OpenAI's chat API from a run or a model, on this machine only."""

import argparse
import contextlib

from adaroll_jax.base.errors import InputError
from adaroll_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's folder, a model's folder or a hub name")
    add("--port", metavar="P", type=int, default=8000, help="0 takes a free one (default: 8000)")
    add("--api-key", metavar="KEY", help="what clients must send (default: a random one)")
    options.add_step(parser)
    options.add_gin_param(parser, "Sampling.max_new_tokens = 1024")


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {arguments.port}")
    key = arguments.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key.split() == [key]):
        raise InputError("--api-key must be ASCII text with no spaces, as a header needs")

    from adaroll_jax.agents.agent import server_class
    from adaroll_jax.config.gin_loader import override_config
    from adaroll_jax.inference.serving import Serving
    from adaroll_jax.runs.stored_model import find_run, open_stored, stored_config

    config = override_config(stored_config(arguments.model), arguments.gin_param)
    model = open_stored(config, find_run(arguments.model), arguments.step)
    try:
        server = server_class()(arguments.model, arguments.port)
    except OSError as error:
        raise InputError(f"--port {arguments.port} cannot be used: {error.strerror}") from None
    with contextlib.closing(server):
        serving = Serving(model, config.sampling, config.data, config.run.seed)
        key = server.admit(serving.receive, key)
        print(f"Serving {arguments.model}\nbase_url: {server.url}\napi_key: {key}", flush=True)
        serving.run()
