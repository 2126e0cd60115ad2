"""A call to the chat API as a job for the engine, in training and in `adaroll serve` alike."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from adaroll_jax.agents.api import ApiError, Reply
from adaroll_jax.agents.call import ApiCall
from adaroll_jax.agents.prompter import Chat, Prompter
from adaroll_jax.sampling.completions import Sample
from adaroll_jax.sampling.engine import Job
from adaroll_jax.sampling.stop_strings import StopStrings


@dataclass(eq=False)
class ChatJob:
    """`own_stops` are the run's stop strings, which stay in a reply's text. A request's do not."""

    call: ApiCall
    chat: Chat
    prompt: list[int]
    prompter: Prompter
    own_stops: tuple[str, ...]

    def __post_init__(self) -> None:
        if not self.prompt:
            raise ApiError("The messages are empty.", param="messages")
        tokenizer = self.prompter.tokenizer
        self._stops = StopStrings([*self.own_stops, *self.call.request.stop], tokenizer)
        self._opened = tokenizer.opens_thinking(self.prompt)

    def job(self, max_tokens: int, **others: Any) -> Job:
        stop_length = partial(self._stops.length, opened=self._opened) if self._stops else None
        return Job(self.prompt, max_tokens, stop_length=stop_length, **others)

    def answer(self, sample: Sample) -> Reply | None:
        """Gives the reply to the client, and returns it unless that has gone."""
        with self.call.refusing_on_failure():
            reply = self._reply(sample)
            return reply if self.call.answer(reply) else None
        return None

    def _reply(self, sample: Sample) -> Reply:
        request, (tokens, logprobs, routes, stopped) = self.call.request, sample
        text = shown = self._stops.text(tokens, self._opened)
        if stopped and not request.include_stop_str_in_output:
            shown = min((text.removesuffix(x) for x in request.stop), key=len, default=text)
        message = self.prompter.message(request, self.chat, shown, self._opened)
        message = message._replace(is_whole=message.is_whole and shown == text)
        decode = partial(self.prompter.tokenizer.backend.decode, skip_special_tokens=False)
        pieces = [decode([token]) for token in tokens] if request.logprobs else []
        return Reply(self.prompt, tokens, logprobs, routes, text, message, stopped, pieces)


def too_long(context: int) -> ApiError:
    """In OpenAI's words, which frameworks look for."""
    message = (
        f"This model's maximum context length is {context} tokens, and the messages leave no room "
        "for a reply. That length is Data.max_prompt_tokens plus Sampling.max_episode_tokens."
    )
    return ApiError(message, param="messages", code="context_length_exceeded")
