"""Fine-tune SmolLM2 on chats, go on with RL, branch the run, and export an adapter for peft.

python -m examples.before_and_after runs/sums ['WarmStart.steps = 20']...
"""

import sys

from adaroll_jax import Result, load_config, train

SETTINGS = ["Model.lora_rank = 8", "Model.lora_targets = ['q_proj', 'v_proj', 'down_proj']"]
SETTINGS += ["Data.prompt = '{question}'", "Data.system_prompt = 'Add.'", "Data.eval_size = 4"]
SETTINGS += ["WarmStart.steps = 8", "WarmStart.batch_size = 4", "Run.steps = 1"]
SETTINGS += ["Allocation.batch_size = 2", "Allocation.group_size = 4", "Run.eval_every = 0"]
SETTINGS += ["Sampling.max_new_tokens = 8", "Sampling.decode_steps = 8"]
SETTINGS += ["Optimizer.micro_batch = 4"]


def rows(numbers: range) -> list[dict[str, str]]:
    return [{"question": f"{n} + 7", "answer": str(n + 7)} for n in numbers]


def main(folder: str, *overrides: str) -> Result:
    chats = [
        {
            "messages": [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": f"#### {row['answer']}"},
            ]
        }
        for row in rows(range(60, 90))
    ]
    config = load_config("smollm2-arithmetic", [*SETTINGS, *overrides])
    train(config, f"{folder}/a", demonstrations=chats, data=rows(range(10, 30)))
    gentler = config.replace({"Optimizer.learning_rate": 2e-6, "Run.steps": 2})
    result = train(gentler, f"{folder}/b", start_from=f"{folder}/a", data=rows(range(10, 50)))
    result.model.export(f"{folder}/adapter", adapter=True)
    return result


if __name__ == "__main__":
    print(main(*sys.argv[1:]).model.generate("35 + 7", temperature=0))
