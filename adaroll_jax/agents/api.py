"""The JSON of OpenAI's chat completions, with vLLM's additions: requests, replies and errors."""

import json
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, PositiveInt, StringConstraints
from pydantic_core import from_json

from adaroll_jax.model.call_format import Call
from adaroll_jax.model.chat import REASONING

# These change nothing in a reply.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_salt"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
}
# These can be honoured only at the value that asks for nothing.
_ONLY_VALUES = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_logprobs"], 0),
    **dict.fromkeys(["min_tokens", "echo", "ignore_eos", "prompt_logprobs"], 0),
    "n": 1,
    "repetition_penalty": 1,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
}
_StopString = Annotated[str, StringConstraints(min_length=1, max_length=256)]
_LISTED = BeforeValidator(lambda x: [x] if isinstance(x, str) else x)


class ApiError(Exception):
    """A refusal, which the client gets in OpenAI's form."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
        self.status, self.body = status, {"error": error}


class Request(pydantic.BaseModel, extra="forbid", frozen=True):
    """The body of a call to /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str = ""
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None  # a variable of the template, as in vLLM
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[_StopString], _LISTED, Field(max_length=64)] = []
    include_stop_str_in_output: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}
    logprobs: bool = False
    return_token_ids: bool = False

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError("The body must be a JSON object.")
        given = {name: x for name, x in given.items() if x is not None and name not in _IGNORED}
        for name, only in _ONLY_VALUES.items():
            if given.pop(name, only) != only:
                message = f"{name} is not supported, other than as {json.dumps(only)}."
                raise ApiError(message, param=name, code="unsupported_value")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            name = f"{fault['loc'][0]!s:.80}"
            cause = "It is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
            raise ApiError(f"{name}: {cause}.", param=name) from None

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Message(NamedTuple):
    """A reply's text, in the parts that the API gives apart."""

    content: str
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    is_whole: bool = True  # whether the parts hold all that was sampled


class Reply(NamedTuple):
    """What the model made of one request."""

    prompt: list[int]
    tokens: list[int]
    logprobs: np.ndarray
    routes: np.ndarray | None
    text: str
    message: Message
    stopped: bool  # by itself, and not by a limit
    pieces: Sequence[str] = ()  # each token's text, if the request asked for log-probabilities


def as_completion(request: Request, reply: Reply, model: str) -> dict[str, Any]:
    content, reasoning, calls, _ = reply.message
    message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning is not None:  # vLLM has had both names
        message |= {"reasoning": reasoning, REASONING: reasoning}
    if calls:
        # An agent may put an id into a prompt, so it follows from the tokens.
        digest = zlib.crc32(np.array(reply.prompt + reply.tokens).tobytes())
        message["tool_calls"] = [_call(x, f"call_{digest:08x}_{n}") for n, x in enumerate(calls)]
    choice = {
        "index": 0,
        "message": message,
        "logprobs": _logprobs(reply) if request.logprobs else None,
        "finish_reason": "length" if not reply.stopped else "tool_calls" if calls else "stop",
    }
    asked, given = len(reply.prompt), len(reply.tokens)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model or model,
        "choices": [choice | ({"token_ids": reply.tokens} if request.return_token_ids else {})],
        "usage": {
            "prompt_tokens": asked,
            "completion_tokens": given,
            "total_tokens": asked + given,
        },
        **({"prompt_token_ids": reply.prompt} if request.return_token_ids else {}),
    }


def as_events(request: Request, completion: dict[str, Any]) -> Iterator[str]:
    """A whole completion as a stream: its role, its parts, its end, and perhaps its usage."""
    common = {name: completion[name] for name in ("id", "created", "model")}
    (choice,) = completion["choices"]
    delta = {name: x for name, x in choice["message"].items() if name != "role"}
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls)]

    def event(*choices: dict[str, Any], **more: Any) -> str:
        filled = [{"index": 0, "delta": {}, "finish_reason": None} | x for x in choices]
        chunk = {**common, "object": "chat.completion.chunk", "choices": filled, **more}
        return f"data: {json.dumps(chunk)}\n\n"

    prompt = {name: x for name, x in completion.items() if name == "prompt_token_ids"}
    yield event({"delta": {"role": "assistant", "content": ""}}, **prompt)
    yield event({"delta": delta} | {x: choice[x] for x in ("logprobs", "token_ids") if x in choice})
    yield event({"finish_reason": choice["finish_reason"]})
    if request.stream_options.get("include_usage"):
        yield event(usage=completion["usage"])
    yield "data: [DONE]\n\n"


def _call(call: Call, identifier: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": identifier, "type": "function", "function": function}


def _logprobs(reply: Reply) -> dict[str, Any]:
    content = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in zip(reply.pieces, reply.logprobs.tolist(), strict=True)
    ]
    return {"content": content}
