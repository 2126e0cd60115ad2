"""The HTTP side of the chat API. It listens on loopback, in a thread of its own."""

import asyncio
import secrets
import threading
from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from adaroll_jax.agents.api import ApiError, Request, as_completion, as_events
from adaroll_jax.agents.call import ApiCall, wrong_key

HOST = "127.0.0.1"
LARGEST_REQUEST = 4 * 2**20  # bytes


class Server:
    """It only reads requests and writes replies. Each key has a function that takes its calls."""

    def __init__(self, model: str, port: int = 0) -> None:
        self._model, self._receivers = model, dict[str, Callable[[ApiCall], None]]()
        app = web.Application(client_max_size=LARGEST_REQUEST, middlewares=[self._guarded])
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="adaroll-server")
        self._thread.daemon = True
        self._thread.start()
        try:
            self._wait_for(self._runner.setup())
            self._wait_for(web.TCPSite(self._runner, HOST, port, backlog=4096).start())
        except BaseException:
            self.close()
            raise
        self.url = f"http://{HOST}:{self._runner.addresses[0][1]}/v1"

    def admit(self, receive: Callable[[ApiCall], None], key: str | None = None) -> str:
        """Gives a key, whose calls go to `receive` until it is revoked."""
        self._receivers[key := key or f"adaroll-{secrets.token_urlsafe(24)}"] = receive
        return key

    def revoke(self, key: str) -> None:
        self._receivers.pop(key, None)

    def close(self) -> None:
        self._wait_for(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait_for(self, coroutine: Any) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _receiver(self, http: web.Request) -> Callable[[ApiCall], None]:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (receive := self._receivers.get(key)):
            raise wrong_key()
        return receive

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._receiver(request)
            if (request.content_length or 0) > LARGEST_REQUEST:
                raise web.HTTPRequestEntityTooLarge(LARGEST_REQUEST, request.content_length or 0)
            response = await handler(request)
        except web.HTTPException as error:
            refusal = ApiError(error.text or error.reason, status=error.status)
            response = web.json_response(refusal.body, status=error.status)
        except ApiError as error:
            response = web.json_response(error.body, status=error.status)
        response.force_close()  # so that a client which is never closed keeps no socket
        return response

    async def _complete(self, http: web.Request) -> web.Response:
        call = ApiCall(request := Request.read(await http.read()))
        self._receiver(http)(call)
        completion = as_completion(request, await asyncio.wrap_future(call.outcome), self._model)
        if not request.stream:
            return web.json_response(completion)
        events = "".join(as_events(request, completion))
        return web.Response(text=events, content_type="text/event-stream")

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "adaroll"}
        return web.json_response({"object": "list", "data": [model]})
