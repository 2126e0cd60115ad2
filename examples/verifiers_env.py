"""Trains on an environment of `verifiers`. It needs `pip install "verifiers<0.4"`.

python -m examples.verifiers_env runs/verifiers

Those releases run an environment in this process, and call only the client that they are given.
From 0.4, `verifiers` runs each agent in a sandbox, which is a hosted one by default.
"""

import sys
from typing import Any

import datasets
import openai
import verifiers as vf

from adaroll_jax import load_config, train


def states_the_answer(completion: list[Any], answer: str) -> float:
    return float(answer in completion[-1].content)


PRODUCTS = [{"question": f"What is {n} * 3?", "answer": str(n * 3)} for n in range(4, 200)]
ENVIRONMENT = vf.SingleTurnEnv(
    dataset=datasets.Dataset.from_list(PRODUCTS),
    system_prompt="Answer in one line.",
    rubric=vf.Rubric(funcs=[states_the_answer]),
)


async def play(row: dict[str, Any], base_url: str, api_key: str) -> float:
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        chat = vf.OpenAIChatCompletionsClient(client)
        rollout = await ENVIRONMENT.run_rollout(dict(row), chat, "adaroll", sampling_args={})
    return rollout["reward"]


if __name__ == "__main__":
    config = load_config("smollm2-arithmetic", sys.argv[2:])
    train(config, sys.argv[1], data=ENVIRONMENT.get_dataset(), agent=play)
