"""Short runs of a TRL trainer on a small random Llama, with all that they did recorded."""

from collections import Counter
from typing import NamedTuple

import datasets
import numpy as np
import torch
import transformers
import trl

from adaroll_solver import Outcomes
from adaroll_solver.allocation.recent import free_entropies
from adaroll_trl import AdaRollTrainer

END = 1
DEFAULT = "an AdaRollTrainer that is given no strategy"
ROWS = [{"prompt": "+".join(str(n) * (1 + n % 3)), "number": n} for n in range(24)]
DATASET = datasets.Dataset.from_list(ROWS)


def right(completion_ids, number, **_):
    """A third of the questions are never solved."""
    return [float(n % 3 > 0 and ids[0] % 2) for ids, n in zip(completion_ids, number, strict=True)]


def short(completion_ids, **_):
    return [1 / len(ids) for ids in completion_ids]


def patchy(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else ids[-1] / 10 for ids in completion_ids]


class Rollout(NamedTuple):
    number: int
    prompt: str
    tokens: list


class Record(transformers.TrainerCallback):
    """Each optimiser step's gradient, and the calls of the rewards that came before it."""

    def __init__(self):
        self.gradients, self.waves = [], [[]]

    def watch(self, number, prompts, completion_ids, **_):
        """A reward function that never applies."""
        self.waves[-1].append(list(map(Rollout, number, prompts, completion_ids)))
        return [None] * len(prompts)

    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradients.append(gradient_of(model))
        self.waves.append([])

    def rollouts(self, step):
        return [rollout for wave in self.waves[step] for rollout in wave]

    def sizes(self, step):
        return Counter(rollout.number for rollout in self.rollouts(step))


def gradient_of(model):
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad]).numpy()


def make(model, folder, strategy, rewards=(right,), config=(), rows=DATASET, **arguments):
    """A trainer with 4 questions × 4 rollouts a step. With no strategy, it is TRL's own."""
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "max_steps": 2,
        "learning_rate": 0.05,
        "optim": "sgd",  # Adam would blow up the rounding errors in a gradient of 0
        "max_grad_norm": 0,
        "num_generations": 4,
        "per_device_train_batch_size": 16,
        "max_completion_length": 6,
    } | dict(config)
    settings["reward_weights"] = [*settings.get("reward_weights", [1] * len(rewards)), 0]
    if len(rewards) > 1 and strategy in ("adaroll", "curriculum"):
        arguments.setdefault("success", rewards[0].__name__)
    record = Record()
    trainer = (AdaRollTrainer if strategy else trl.GRPOTrainer)(
        str(model),
        [*rewards, record.watch],
        trl.GRPOConfig(**settings),
        datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows,
        callbacks=[record],
        **arguments | ({"strategy": strategy} if strategy not in (None, DEFAULT) else {}),
    )
    trainer.record = record
    return trainer


def train(*arguments, **keywords):
    trainer = make(*arguments, **keywords)
    trainer.train()
    return trainer


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def scripted():
    """A `rollout_func` whose k-th answer to a prompt is the same in whatever order it is asked."""
    asked = Counter()

    def roll_out(prompts, trainer):
        answers = []
        for prompt in prompts:
            asked[prompt] += 1
            rng = np.random.default_rng([asked[prompt], *prompt.encode()])
            answers.append([*rng.integers(7, 21, rng.integers(1, 6)).tolist(), END][:5])
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": answers,
            "logprobs": [[-3.0] * len(x) for x in answers],
            "env_mask": [[int(place != 1) for place in range(len(x))] for x in answers],
        }

    return roll_out


def rewards_of(function, rollouts):
    given = function(
        completion_ids=[x.tokens for x in rollouts], number=[x.number for x in rollouts]
    )
    return np.array(given, float)


def grpo_advantages(rollouts, rewards, group_size=4):
    """(r − mean)/std in each question's group, weighted so that all questions count the same."""
    numbers, result = np.array([x.number for x in rollouts]), []
    for number, reward in zip(numbers, rewards, strict=True):
        group = rewards[numbers == number]
        advantage = (reward - group.mean()) / (group.std(ddof=1) + 1e-4)
        result.append(advantage * group_size / len(group))
    return result


def plain_logprobs(model, folder, rollouts):
    """Each reply's log-probability, one whole sequence at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for _, prompt, tokens in rollouts:
        logits = model(torch.tensor([tokenizer(prompt)["input_ids"] + tokens])).logits[0]
        yield logits[-len(tokens) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].sum()


def plain_gradient(folder, rollouts, advantages, total=None):
    """Of −Σ advantage · log-probability, over `total`, which by default counts all tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    total = total or sum(len(rollout.tokens) for rollout in rollouts)
    for logprob, advantage in zip(plain_logprobs(model, folder, rollouts), advantages, strict=True):
        (-advantage * logprob / total).backward()
    return gradient_of(model)


def free_entropy(folder, rollouts, group_size):
    """Of a first step in equal groups, graded by `right`, from plain log-probabilities."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logprobs = np.array([[x.item()] for x in plain_logprobs(model, folder, rollouts)])
    won, groups = rewards_of(right, rollouts), np.arange(len(rollouts)) // group_size
    return free_entropies(Outcomes(groups, won, won, np.ones(len(won)), logprobs)).mean()


def streamed():
    return DATASET.to_iterable_dataset()


def assert_same_gradient(found, expected):
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
