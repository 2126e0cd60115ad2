import pytest

from adaroll_jax.sampling.distribution import TokenDistribution
from tests.models import WORDS, make_programs


@pytest.fixture(scope="session")
def plain(llama):
    """The programs that most tests share."""
    return make_programs(llama[0], TokenDistribution(len(WORDS)))
