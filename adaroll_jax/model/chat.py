"""A turn of a conversation, as a chat template takes it."""

from typing import NamedTuple


class Turn(NamedTuple):
    role: str  # "system", "user" or "assistant"
    content: str
