import jax
import numpy as np
import pytest

from adaroll_jax import Objective, Optimizer
from adaroll_jax.grpo.scorer import Scorer
from tests.grpo import naive
from tests.grpo.test_loss import DISTRIBUTION
from tests.grpo.test_update import update_of
from tests.models import load_reference
from tests.quick_runs import REUSE


def test_only_the_models_own_tokens_are_scored_as_transformers_scores_them(llama, llama_folder):
    whole, policy = naive.random_batch([7, 1, 2, 6]), load_reference(llama_folder)
    is_own = np.arange(7) % 3 != 1
    batch = whole._replace(mask=whole.mask & is_own)
    scorer = REUSE.made(Scorer, llama[0].network, DISTRIBUTION, 3, jax.jit)
    table = scorer(llama[1], batch.minibatch())
    each = scorer.sequences(llama[1], [x.sequences[0] for x in batch.rollouts()])

    assert not table[~batch.mask].any()
    for row, mask in enumerate(batch.mask):
        expected = naive.logprobs(policy, whole, row).detach().numpy()[mask[whole.mask[row]]]
        np.testing.assert_allclose(table[row, mask], expected, atol=1e-5)
        np.testing.assert_allclose(each[row], expected, atol=1e-5)


def test_the_kl_of_every_minibatch_is_from_the_first_weights(llama, llama_folder, tmp_path):
    batch, objective = naive.random_batch([7, 1, 2, 6]), Objective(kl=0.3)
    policy, reference = load_reference(llama_folder), load_reference(llama_folder)
    for weight in policy.parameters():
        weight.data *= 1.1
    update = update_of(llama[0], objective, Optimizer(learning_rate=0, minibatches=2))
    learner = update.descent.init(llama[0].load_params())._replace(
        params=naive.as_params(policy.named_parameters(), llama[0].network, tmp_path)
    )
    found = update.learn(learner, batch.experience(minibatches=2)).metrics["kl"]

    # Without advantages the loss is the KL term, and each minibatch has two of the four groups.
    expected = naive.loss(policy, reference, batch._replace(rewards=np.zeros(16)), objective) / 0.3
    assert found == pytest.approx(expected.item(), rel=1e-3)
    assert found > 0.01
