"""What passes between the server's thread and the engine's."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError

from adaroll_jax.agents.api import ApiError, Reply, Request
from adaroll_jax.base.errors import first_line


class ApiCall:
    """A request that waits for its reply. Whoever has the engine answers it, from any thread."""

    def __init__(self, request: Request) -> None:
        self.request, self.outcome = request, Future[Reply]()

    def answer(self, reply: Reply) -> bool:
        """Whether the client was still there."""
        with contextlib.suppress(InvalidStateError):
            self.outcome.set_result(reply)
        return not self.outcome.cancelled()

    def refuse(self, error: ApiError) -> None:
        with contextlib.suppress(InvalidStateError):
            self.outcome.set_exception(error)

    @contextlib.contextmanager
    def refusing_on_failure(self) -> Iterator[None]:
        """For work on the client's messages and schemas, whose faults must harm no other call."""
        try:
            yield
        except ApiError as error:
            self.refuse(error)
        except Exception as error:
            self.refuse(ApiError(first_line(error), param="messages"))


def wrong_key() -> ApiError:
    message = "The API key is wrong, or its rollout has ended."
    return ApiError(message, status=401, code="invalid_api_key")
