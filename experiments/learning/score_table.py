"""Samples a real model once, and keeps each reply's outcome and score.

A reply's score is the gradient of its log-probability. It is taken at a fresh LoRA of rank 1,
which is a random projection of the whole gradient. Its probe is the far smaller projection that
the trainer gives the default rule. Making the table needs torch.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from adaroll_jax import Config
from adaroll_jax.base.progress import Progress
from adaroll_jax.data.rollout import Rollout, padded, stacked
from adaroll_jax.grpo.gradient import PROBE_SIZE
from adaroll_jax.training.trainer import Trainer

QUESTIONS_AT_ONCE, REPLIES = 8, 16


class ScoreTable(NamedTuple):
    """Q questions with R replies each."""

    success: np.ndarray  # [Q, R]
    logprobs: np.ndarray  # [Q, R, T]
    lengths: np.ndarray  # [Q, R]
    probes: np.ndarray  # [Q, R, PROBE_SIZE]
    scores: np.ndarray  # [Q, R, Q·R], in a basis of the space that they span


def score_table(config: Config, questions: int, folder: Path) -> ScoreTable:
    """Each part is stored in `folder` once it is made, so the same call resumes."""
    paths = [folder / f"part-{n}.npz" for n in range(questions // QUESTIONS_AT_ONCE)]
    if not all(map(Path.exists, paths)):
        folder.mkdir(parents=True, exist_ok=True)
        _make_parts(config, paths)
    parts = [np.load(path) for path in paths]
    *columns, scores = (np.concatenate([x[name] for x in parts]) for name in ScoreTable._fields)
    variances, basis = np.linalg.eigh(scores @ scores.T)
    columns.append(basis * np.sqrt(variances.clip(0)))
    return ScoreTable(*(x.reshape(-1, REPLIES, *x.shape[1:]) for x in columns))


def _make_parts(config: Config, paths: list[Path]) -> None:
    sizes = {"Allocation.batch_size": QUESTIONS_AT_ONCE, "Allocation.group_size": REPLIES}
    trainer = Trainer(config.replace(sizes | {"Allocation.strategy": "uniform"}))
    state, width = trainer.initial_state(Progress()), config.sampling.max_new_tokens
    scorer = _Scorer(config.model.source, config.sampling.temperature)
    for step, path in enumerate(paths):
        if path.exists():
            continue
        rollouts = trainer.collector.collect(state._replace(step=step)).rollouts
        groups = [rollouts[at : at + REPLIES] for at in range(0, len(rollouts), REPLIES)]
        probes, scores = map(np.concatenate, zip(*map(scorer.scores, groups), strict=True))
        np.savez(
            draft := path.with_stem("draft"),
            success=[rollout.success for rollout in rollouts],
            logprobs=stacked(rollouts, "logprobs", width=width),
            lengths=[rollout.length for rollout in rollouts],
            probes=probes,
            scores=scores,
        )
        draft.rename(path)


class _Scorer:
    """Where LoRA adds B·A·x to a layer's output, B's gradient is Σ over tokens of δ·(A·x)."""

    def __init__(self, source: str, temperature: float) -> None:
        torch.manual_seed(0)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._model = load(source, dtype=torch.float32).requires_grad_(False)
        self._temperature, self._parts = temperature, list[torch.Tensor]()
        for layer in self._model.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_buffer(
                    "down", torch.randn(layer.in_features) / layer.in_features**0.5
                )
                layer.register_forward_hook(self._watch)

    def _watch(self, layer: Any, inputs: Any, output: torch.Tensor) -> None:
        down = inputs[0].detach() @ layer.down
        output.register_hook(
            lambda delta: self._parts.append(torch.einsum("rt,rto->ro", down, delta))
        )

    def scores(self, group: list[Rollout]) -> tuple[np.ndarray, np.ndarray]:
        """The probes and the scores of the replies to one question."""
        tokens = torch.tensor(padded([x.sequences[0].all_tokens() for x in group], dtype=np.int64))
        mask = torch.tensor(stacked(group, "mask"))
        embedded, width = self._model.model.embed_tokens(tokens[:, :-1]), mask.shape[1]
        probes = torch.zeros(len(group), 1, PROBE_SIZE, requires_grad=True)
        embedded[:, -width:] *= 1 + probes[..., torch.arange(embedded.shape[2]) % PROBE_SIZE]
        logits = self._model(inputs_embeds=embedded, logits_to_keep=width, use_cache=False).logits
        logprobs = torch.log_softmax(logits / self._temperature, dim=-1)
        self._parts.clear()
        total = logprobs.gather(2, tokens[:, -width:, None])[mask].sum()
        (slopes,) = torch.autograd.grad(total, probes)
        return slopes[:, 0].numpy(), torch.cat(self._parts, dim=1).numpy()
