import pytest

from adaroll_jax.sampling.distribution import TokenDistribution
from tests.models import WORDS, make_sampler


@pytest.fixture(scope="session")
def plain(llama):
    """The sampler of most tests, which so share its programs."""
    return make_sampler(llama[0], TokenDistribution(len(WORDS)))
