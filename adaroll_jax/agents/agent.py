"""A user's agent, held to its contract, with the server that it calls."""

import contextlib
import functools
import importlib.util
import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

import jax

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.question import Question
from adaroll_jax.rewards.calls import on_event_loop
from adaroll_jax.rewards.signature import copied

if TYPE_CHECKING:
    from adaroll_jax.agents.server import Server

logger = logging.getLogger(__name__)

RAISED, HUNG, SILENT = "agent_errors", "agent_timeouts", "agents_without_calls"
MODEL_NAME = "adaroll"  # a request may name any


class Agent:
    """A function of (row, base_url, api_key). It may be idle for `seconds` between two calls."""

    def __init__(self, function: Callable[..., Any], seconds: float) -> None:
        try:
            inspect.signature(function).bind("row", "base_url", "api_key")
        except (TypeError, ValueError):
            raise InputError(
                f"agent must be a function of (row, base_url, api_key), not {function!r:.80}"
            ) from None
        if jax.process_count() > 1:
            raise InputError(
                "An agent can be trained in one process only, since the hosts must decode in step "
                "and its calls arrive when they will. Use one host, or write it as an environment."
            )
        self.function, self.seconds, self._said = function, seconds, set[str]()
        self._make_server = server_class()

    @functools.cached_property
    def server(self) -> "Server":
        return self._make_server(MODEL_NAME)

    def start(self, question: Question, key: str) -> Future[Any]:
        """Cancelling what this gives stops an async agent, and leaves a plain one's thread."""
        run = functools.partial(
            self.function, copied(dict(question.row or {})), self.server.url, key
        )
        if inspect.iscoroutinefunction(self.function):
            return on_event_loop(run())
        outcome = Future[Any]()

        def work() -> None:
            with contextlib.suppress(InvalidStateError):  # it was given up
                try:
                    if inspect.isawaitable(result := run()):
                        task = on_event_loop(result)
                        outcome.add_done_callback(lambda _: task.cancel())
                        result = task.result()
                except BaseException as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(result)

        threading.Thread(target=work, name="adaroll-agent", daemon=True).start()
        return outcome

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning("%s", message)

    def close(self) -> None:
        if server := vars(self).pop("server", None):
            server.close()


def server_class() -> type["Server"]:
    if not importlib.util.find_spec("aiohttp"):
        raise InputError('The chat API needs its server library: run pip install ".[agents]"')
    from adaroll_jax.agents.server import Server

    return Server
