import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adaroll_jax.grpo.objective import OBJECTIVES, k3_divergence

every_objective = pytest.mark.parametrize("name", OBJECTIVES)


def loss_and_gradient(name, logprobs, mask, *, sampled=None, reference=None, advantage=1.0):
    """For one rollout, with a KL term."""
    logprobs, mask = jnp.array([logprobs], float), jnp.array([mask], bool)
    sampled, reference = (logprobs if x is None else jnp.array([x]) for x in (sampled, reference))

    def loss(logprobs):
        losses = OBJECTIVES[name].token_losses(
            sampled, jnp.array([advantage]), mask, None, logprobs
        )
        losses += k3_divergence(logprobs, reference, mask)
        return (OBJECTIVES[name].average_within(mask.shape[1])(mask, jnp.ones(1)) * losses).sum()

    value, gradient = jax.value_and_grad(loss)(logprobs)
    return float(value), gradient[0].tolist()


@every_objective
@pytest.mark.parametrize("junk", [np.nan, -np.inf])
def test_masked_positions_do_not_reach_the_loss_or_the_gradient(name, junk):
    share = 0.5 if name == "dr_grpo" else 1  # it divides by the limit on length
    loss = 0 if name == "cispo" else -1  # it has log ρ where the others have ρ
    assert loss_and_gradient(name, [-1], [1]) == (loss, [-1])
    assert loss_and_gradient(name, [-1, junk], [1, 0]) == (loss * share, [-share, 0])
    assert loss_and_gradient(name, [-1, junk], [0, 0]) == (0, [0, 0])


@every_objective
def test_far_apart_log_probabilities_stay_finite(name):
    for loss, gradient in [
        loss_and_gradient(name, [-100], [1], reference=[0.0]),
        loss_and_gradient(name, [0], [1], sampled=[-100.0], advantage=-1.0),
    ]:
        assert 1 < loss < np.inf
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("name", "ratio", "advantage", "loss", "gradient"),
    [
        ("grpo", 1.25, 1, -1.2, 0),
        ("dapo", 1.25, 1, -1.25, -1.25),
        ("dapo", 1.5, 1, -1.28, 0),
        ("grpo", 1.5, -1, 1.5, 1.5),
        ("grpo", 0.5, -1, 0.8, 0),
        ("grpo", 0.5, 1, -0.5, -0.5),
    ],
)
def test_clipping(name, ratio, advantage, loss, gradient):
    result = loss_and_gradient(name, [np.log(ratio) - 1], [1], sampled=[-1.0], advantage=advantage)
    assert result == (pytest.approx(loss), [pytest.approx(gradient)])


def test_gspo_spreads_a_rollouts_gradient_evenly_however_its_tokens_are_weighted():
    def loss(log_ratio):
        losses = OBJECTIVES["gspo"].surrogate(log_ratio, jnp.ones(1), jnp.ones((1, 3), bool))
        return (losses * jnp.array([2, 0.5, 0.5])).mean()

    np.testing.assert_allclose(jax.grad(loss)(jnp.zeros((1, 3))), [[-1 / 3] * 3], rtol=1e-6)
