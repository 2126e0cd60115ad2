"""Text to tokens and back, with the model's chat template and stop tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import tokenizers

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.chat_template import ChatTemplate
from adaroll_jax.model.sentencepiece_backend import BREAK, FILE_NAMES, SentencePieceBackend
from adaroll_jax.model.settings import TEXT_VERSION

Backend = tokenizers.Tokenizer | SentencePieceBackend

TEXTS_AT_ONCE = 1024  # an encoding takes far more memory than the ids that are kept of it


@dataclass(frozen=True)
class Tokenizer:
    """A model's vocabulary, chat template and stop tokens."""

    backend: Backend
    stop_ids: tuple[int, ...]  # the tokenizer's own end token comes first
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # what templates refer to
    text_version: int = TEXT_VERSION

    @classmethod
    def of_bytes(cls) -> Self:
        """A token for each byte and one to stop: reads any text, with no download."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {character: number for number, character in enumerate(alphabet)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|end|>"])
        return cls(backend, stop_ids=(len(alphabet),))

    @classmethod
    def from_folder(
        cls,
        folder: Path,
        config: dict[str, Any],
        stop_ids: Sequence[int | list[int] | None],
        text_version: int = TEXT_VERSION,
    ) -> Self:
        """From the tokenizer's files and `config`, and other files' `eos_token_id`s."""
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        backend = _backend(folder, config, special)
        stops = [backend.token_to_id(special["eos_token"])] if "eos_token" in special else []
        for ids in stop_ids:
            stops += ids if isinstance(ids, list) else [ids]
        template = _chat_template(folder, config)
        if text_version > 1:
            stops.append(_end_of_turn(backend, template, special))
        distinct = tuple(stop for stop in dict.fromkeys(stops) if stop is not None)
        if not distinct:
            raise InputError("it names no end token: set eos_token_id in generation_config.json")
        return cls(backend, distinct, template, special, text_version)

    @property
    def vocab_size(self) -> int:
        """The number of real ids. A model may have more logits than this."""
        return self.backend.get_vocab_size(with_added_tokens=True)

    @property
    def ids_in_use(self) -> int:
        """Leaves out control tokens at the end that no prompt can hold, as Gemma's for images."""
        spare = {
            self.backend.token_to_id(token)
            for token, special in _added_tokens(self.backend).items()
            if special and token not in (self.chat_template or "")
        } - {*self.stop_ids, self.backend.token_to_id(self.special_tokens.get("bos_token", ""))}
        return next(n for n in range(self.vocab_size, -1, -1) if n - 1 not in spare)

    def template(self, variables: Mapping[str, Any]) -> ChatTemplate | None:
        if self.chat_template is None:
            return None
        return ChatTemplate(self.chat_template, {**self.special_tokens, **variables})

    def encode_piece(self, text: str) -> list[int]:
        """Text from the middle of a conversation. No normaliser can make a control token of it."""
        return self._without_breaks.encode_batch([text], add_special_tokens=False)[0].ids

    def encode_prompts(
        self,
        texts: Sequence[str],
        *,
        chat: bool,
        earlier: Sequence[Sequence[Turn]] | None = None,
        started: Sequence[str] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[list[int]]:
        """Each text as a user's turn awaiting a reply, or as the start of a document.

        A text's `earlier` turns come before it, and a reply that has `started` after it. In a
        document, each is a paragraph.
        """
        chats = [
            [*turns, Turn("user", text)]
            for text, turns in zip(texts, earlier or [()] * len(texts), strict=True)
        ]
        starts = started or [""] * len(chats)
        if not (template := self.template(template_kwargs or {}) if chat else None):
            documents = [
                "\n\n".join([turn.content for turn in turns] + [start] * bool(start))
                for turns, start in zip(chats, starts, strict=True)
            ]
            return self._encode(documents, add_special_tokens=True)
        rendered = list(map(template.prompt, chats, starts))
        return self._encode(rendered, add_special_tokens=False)  # the template writes its own BOS

    def encode_replies(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as a finished completion."""
        plain = list(map(self.as_plain_text, texts))
        return [[*ids, self.stop_ids[0]] for ids in self._encode(plain, add_special_tokens=False)]

    def decode_reply(self, ids: Sequence[int]) -> str:
        """A completion's text, without stop and padding tokens."""
        shown = [i for i in ids if i not in self._hidden_ids]
        return self.backend.decode(shown, skip_special_tokens=self.text_version == 1)

    def as_plain_text(self, text: str) -> str:
        """Marks any control token in `text`, so that it is encoded as the characters that it is."""
        if self.text_version == 1 or not self._control_tokens:
            return text
        return self._control_tokens.sub(lambda found: found[0] + BREAK, text)

    def as_foreign_text(self, text: str) -> str:
        """Marks every added token, since tags such as </tool_response> are often not special."""
        text = text.encode(errors="replace").decode()  # a lone surrogate cannot be tokenised
        return self._tags.sub(lambda found: found[0] + BREAK, text) if self._tags else text

    @cached_property
    def _tags(self) -> re.Pattern[str] | None:
        return _first_characters([x for x in _added_tokens(self.backend) if x.strip(" \t\n▁")])

    @cached_property
    def _hidden_ids(self) -> set[int | None]:
        padding = self.special_tokens.get("pad_token")
        return {*self.stop_ids, self.backend.token_to_id(padding) if padding else None}

    @cached_property
    def _control_tokens(self) -> re.Pattern[str] | None:
        added = _added_tokens(self.backend).items()
        stops = {x for x, _ in added if self.backend.token_to_id(x) in self.stop_ids}
        return _first_characters([x for x, special in added if special or x in stops])

    @cached_property
    def _without_breaks(self) -> Backend:
        """Looks for control tokens first, and only then removes the breaks that hid some."""
        if isinstance(self.backend, SentencePieceBackend):
            return self.backend
        described = json.loads(self.backend.to_str())
        for token in described["added_tokens"]:
            token["normalized"] = False
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
        steps += filter(None, [described["normalizer"]])
        described["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return tokenizers.Tokenizer.from_str(json.dumps(described))

    def _encode(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        encode = partial(self.backend.encode_batch, add_special_tokens=add_special_tokens)
        parts = (list(texts[i : i + TEXTS_AT_ONCE]) for i in range(0, len(texts), TEXTS_AT_ONCE))
        encoded = [encoding.ids for part in parts for encoding in encode(part)]
        for index, text in enumerate(texts):
            if BREAK in text:
                (encoding,) = self._without_breaks.encode_batch(
                    [text], add_special_tokens=add_special_tokens
                )
                encoded[index] = encoding.ids
        return encoded


def _first_characters(tokens: list[str]) -> re.Pattern[str] | None:
    """Matches the first character of any that is long enough to be broken."""
    longer = [re.escape(token) for token in tokens if len(token) > 1]
    return re.compile(f"(?={'|'.join(longer)}).", re.DOTALL) if longer else None


def _added_tokens(backend: Backend) -> dict[str, bool]:
    """Each token that is matched whole, and whether it is special."""
    if isinstance(backend, SentencePieceBackend):
        return backend.added_tokens()
    return {x.content: x.special for x in backend.get_added_tokens_decoder().values()}


def _end_of_turn(backend: Backend, template: str | None, special: dict[str, str]) -> int | None:
    """The control token that ends a reply in the template. A base model's EOS is often another."""
    try:
        after = ChatTemplate(template, special).after_a_reply().lstrip() if template else ""
    except InputError:  # that is reported if the template is used
        return None
    token = max(filter(after.startswith, _added_tokens(backend)), key=len, default=None)
    return backend.token_to_id(token) if token else None


def _backend(folder: Path, config: dict[str, Any], special: dict[str, str]) -> Backend:
    files = [folder / name for name in ("tokenizer.json", *FILE_NAMES)]
    file = next(filter(Path.exists, files), None)
    if file is None:
        raise InputError("it has no tokenizer.json, and no sentencepiece tokenizer.model")
    try:
        if file.suffix == ".model":
            listed = folder / "added_tokens.json"
            added = json.loads(listed.read_bytes()) if listed.exists() else {}
            return SentencePieceBackend(file, config, special, added)
        backend = tokenizers.Tokenizer.from_buffer(file.read_bytes())
    except Exception as error:  # neither library raises a narrower type
        raise InputError(f"its {file.name} cannot be read: {first_line(error)}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    file = folder / "chat_template.jinja"
    source = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source or None
