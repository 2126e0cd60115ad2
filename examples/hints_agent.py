"""The game of hints.py, played by a program that knows only OpenAI's client.

adaroll train examples/hints_agent.gin --workdir runs/hints-agent
"""

from typing import Any

import openai

from examples import hints

# Making a client takes far longer than `tiny` takes to reply, so each rollout copies this one.
CLIENT = openai.AsyncOpenAI(base_url="http://127.0.0.1", api_key="unused")


def rows() -> list[dict[str, Any]]:
    """The warm start needs the question, which the environment wrote itself."""
    return [row | {"question": hints.Game(row).prompt()} for row in hints.rows()]


async def play(row: dict[str, Any], base_url: str, api_key: str) -> float:
    chat = CLIENT.with_options(base_url=base_url, api_key=api_key).chat.completions
    game, messages = hints.Game(row), list[Any]()
    outcome: str | float = game.prompt()
    while isinstance(outcome, str):
        messages.append({"role": "user", "content": outcome})
        reply = (await chat.create(model="adaroll", messages=messages)).choices[0].message
        messages.append({"role": "assistant", "content": reply.content})
        outcome = game.step(reply.content or "")
    return outcome
