"""The exact Bellman recursion over a whole batch.

    V(state) = max over j of p_j·V(success at j) + (1 − p_j)·V(failure at j)

and V = U once the budget is spent. It goes backwards a layer at a time, and a layer is one vmapped
gather from the next, cut into chunks of one shape so that it compiles once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_solver.bamdp import expectation
from adaroll_solver.bamdp.joint_states import JointStates
from adaroll_solver.bamdp.problem import Problem
from adaroll_solver.precision import in_float64

CHUNK_WORK = 2**19
TIE = 1e-12  # actions this close to the best, as a share of its value, are as good


class Solution(NamedTuple):
    """An exactly solved problem: its optimal expected utility, and each state's best actions."""

    value: float
    # uint8 [states before the last layer, ceil(B / 8)]: a bit for each place in the state's
    # falling order, set where the next rollout is optimal.
    best: np.ndarray


@jax.jit
def bellman_backup(
    states: JointStates, chance: jax.Array, after: jax.Array, chunk: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The values and best actions of `chunk` [states, B], from the next layer's values `after`.

    A cell numbers a pair (successes, failures), and has a `chance` of success. A state is the B
    questions' cells in descending order.
    """
    place = jnp.arange(chunk.shape[1])

    def one_state(cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        ahead = jnp.append(len(chance), cells[:-1])

        def successor(j: jax.Array, cell: jax.Array) -> jax.Array:
            # The question at place j moves up to `cell`, and those that it passes move down one.
            moved = jnp.where(place <= j, jnp.maximum(cells, jnp.minimum(ahead, cell)), cells)
            return after[states.number(moved)]

        failed = cells + (states.successes + states.failures + 1)[cells]
        lose, win = (jax.vmap(successor)(place, failed + won) for won in (0, 1))
        p = chance[cells]
        q = jnp.where(failed < len(chance), p * win + (1 - p) * lose, -jnp.inf)  # at max_group
        return q.max(), q >= q.max() - TIE * jnp.abs(q.max())

    return jax.vmap(one_state)(chunk)


def solve(problem: Problem) -> Solution:
    """Solves the problem exactly. It sets no limit, so call `joint_states.check_size` first."""
    if problem.leaves_no_choice:
        return Solution(expectation.uniform_value(problem), np.zeros(0, np.uint8))
    states = JointStates.of(problem)
    sizes, counts = states.layer_sizes, (states.successes, states.failures)
    chunk_size = min(CHUNK_WORK // problem.batch_size**2, int(sizes.max()))

    def chunks(layer: int) -> Iterator[np.ndarray]:
        """The layer's states in equal chunks. The last chunk is padded with repeats."""
        for start in range(0, sizes[layer], chunk_size):
            yield states.cells(layer, np.minimum(start + np.arange(chunk_size), sizes[layer] - 1))

    ends = [problem.worth(*(x[cells] for x in counts)) for cells in chunks(problem.spare)]
    values, best = np.concatenate(ends)[: sizes[-1]], []
    with in_float64():
        tables = jax.device_put((states, problem.chance[counts]))
        for layer in reversed(range(problem.spare)):
            after = jax.device_put(np.pad(values, (0, sizes.max() - len(values))))
            done = jax.device_get([bellman_backup(*tables, after, x) for x in chunks(layer)])
            values, optimal = (np.concatenate(x)[: sizes[layer]] for x in zip(*done, strict=True))
            best.append(np.packbits(optimal, axis=-1))

    value = sum(
        _opening_chances(problem, states.cells(0, numbers)) @ values[numbers]
        for numbers in np.array_split(np.arange(sizes[0]), -(-sizes[0] // chunk_size))
    )
    return Solution(float(value), np.concatenate(best[::-1]))


def _opening_chances(problem: Problem, cells: np.ndarray) -> np.ndarray:
    """The chance that min_group rollouts of every question lead to each state of layer 0."""
    _, chances = expectation.group_outcomes(problem, problem.min_group)
    counts = (cells[..., None] == np.arange(len(chances))).sum(axis=1)
    return expectation.multinomial(counts, chances)
