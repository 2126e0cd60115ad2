"""Which questions are asked, and how replies are scored."""

from dataclasses import dataclass

from adaroll_jax.data.settings import RowSettings
from adaroll_jax.episodes.settings import EpisodeSettings
from adaroll_jax.rewards.settings import RewardSettings


@dataclass(frozen=True, kw_only=True)
class Data(EpisodeSettings, RewardSettings, RowSettings):
    """Which questions are asked, how they are put to the model, and how replies are scored."""
