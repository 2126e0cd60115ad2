"""Trains an agent of the OpenAI Agents SDK. It needs `pip install openai-agents`.

python -m examples.agents_sdk runs/agents-sdk
"""

import sys
from typing import Any

import agents
import openai

from adaroll_jax import load_config, train

agents.set_tracing_disabled(True)  # or the SDK sends every rollout to OpenAI


@agents.function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


async def solve(row: dict[str, Any], base_url: str, api_key: str) -> str:
    """The maths grader grades the text that this returns."""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = agents.OpenAIChatCompletionsModel("adaroll", client)
        agent = agents.Agent("Solver", instructions="Be brief.", tools=[multiply], model=model)
        return (await agents.Runner.run(agent, row["question"], max_turns=4)).final_output


ROWS = [{"question": f"What is {n} * 12?", "answer": str(n * 12)} for n in range(2, 200)]

if __name__ == "__main__":
    config = load_config("smollm2-arithmetic", ["Sampling.max_new_tokens = 48", *sys.argv[2:]])
    train(config, sys.argv[1], data=ROWS, agent=solve)
