"""Text to tokens and back, with the model's chat template and stop tokens.

Text from a row or a tool must not become a control token, while a setting in the same message may
hold one. transformers' `sanitize_control_tokens` treats a whole chat alike, so such text is marked
with a `BREAK` instead, which hides the token and is removed only after tokens have been looked for.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import tokenizers

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import plainly_named
from adaroll_jax.base.thinking import opens_thinking
from adaroll_jax.model.chat import ChatTemplate
from adaroll_jax.model.families import text_config
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.settings import TEXT_VERSION

BREAK = "\ufdd0"  # Unicode keeps this for a program's own use
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
TEXTS_AT_ONCE = 1024  # an encoding takes far more memory than the ids that are kept of it


@dataclass(frozen=True)
class Tokenizer:
    """A model's vocabulary, chat template and stop tokens."""

    backend: tokenizers.Tokenizer
    stop_ids: tuple[int, ...]  # the tokenizer's own end token comes first
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # what templates refer to
    text_version: int = TEXT_VERSION
    taught_stops: tuple[int, ...] = ()  # those of `stop_ids` that came from a teacher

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
        cls, folder: ModelFolder, text_version: int = TEXT_VERSION, base: ModelFolder | None = None
    ) -> Self:
        """If `folder` is an adapter's, its `base` may list the stop tokens."""
        (backend, template, special), base = _load(folder), base or folder
        generation = base.json("generation_config.json") or text_config(base.json("config.json"))
        listed = generation.get("eos_token_id")
        if text_version > 3:
            listed = folder.json("generation_config.json").get("eos_token_id", listed)
        stops = [backend.token_to_id(special.get("eos_token", ""))]
        stops += listed if isinstance(listed, list) else [listed]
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
        added, template = self.backend.get_added_tokens_decoder(), self.chat_template or ""
        spare = {i for i, token in added.items() if token.special and token.content not in template}
        spare -= {
            *self.stop_ids,
            self.backend.token_to_id(self.special_tokens.get("bos_token", "")),
        }
        return next(n for n in range(self.vocab_size, -1, -1) if n - 1 not in spare)

    def template(self, variables: Mapping[str, Any]) -> ChatTemplate | None:
        if self.chat_template is None:
            return None
        return ChatTemplate(self.chat_template, {**self.special_tokens, **variables})

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        encode = partial(self.backend.encode_batch, add_special_tokens=add_special_tokens)
        parts = (list(texts[i : i + TEXTS_AT_ONCE]) for i in range(0, len(texts), TEXTS_AT_ONCE))
        encoded = [encoding.ids for part in parts for encoding in encode(part)]
        for index, text in enumerate(texts):
            if BREAK in text:
                encoding = self._without_breaks.encode(text, add_special_tokens=add_special_tokens)
                encoded[index] = encoding.ids
        return encoded

    def encode_piece(self, text: str) -> list[int]:
        """Text from the middle of a conversation. No normaliser can make a control token of it."""
        return self._without_breaks.encode(text, add_special_tokens=False).ids

    def encode_replies(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as a finished completion."""
        plain = list(map(self.as_plain_text, texts))
        return [[*ids, self.stop_ids[0]] for ids in self.encode(plain, add_special_tokens=False)]

    def decode_reply(self, ids: Sequence[int]) -> str:
        """A completion's text, without stop and padding tokens."""
        shown = [i for i in ids if i not in self._hidden_ids]
        return self.backend.decode(shown, skip_special_tokens=self.text_version == 1)

    def opens_thinking(self, ids: Sequence[int]) -> bool:
        """Whether a reply that follows these tokens begins inside thinking."""
        return opens_thinking(self.backend.decode(list(ids[-16:]), skip_special_tokens=False))

    @property
    def is_of_bytes(self) -> bool:
        return self.vocab_size == 256 + 1

    @property
    def has_earlier_tools(self) -> bool:
        return self.text_version < 4

    def fingerprint(self) -> str:
        stops = [x for x in self.stop_ids if x not in self.taught_stops]
        described = [sorted(self.backend.get_vocab().items()), self.chat_template, stops]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]

    def as_plain_text(self, text: str) -> str:
        """Marks any control token in `text`, so that it is encoded as the characters that it is."""
        return self._control_tokens.sub(lambda found: found[0] + BREAK, text)

    def without_marks(self, text: str) -> str:
        return text.replace(BREAK, "")

    def starts_with_control(self, text: str) -> bool:
        return bool(self._control_tokens.match(text))

    def ends_with_marked_stop(self, text: str) -> bool:
        """For what `as_plain_text` gave."""
        stops = (self.as_plain_text(self.backend.id_to_token(x) or "") for x in self.stop_ids)
        return text.rstrip().endswith(tuple(stop for stop in stops if BREAK in stop))

    def as_foreign_text(self, text: str) -> str:
        """Marks every added token, since tags such as </tool_response> are often not special."""
        text = text.encode(errors="replace").decode()  # a lone surrogate cannot be tokenised
        return self._tags.sub(lambda found: found[0] + BREAK, text)

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        return _first_characters([x for x in _added_tokens(self.backend) if x.strip(" \t\n▁")])

    @cached_property
    def _hidden_ids(self) -> set[int | None]:
        padding = self.special_tokens.get("pad_token")
        return {*self.stop_ids, self.backend.token_to_id(padding) if padding else None}

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        added = self.backend.get_added_tokens_decoder().items()
        return _first_characters([x.content for i, x in added if x.special or i in self.stop_ids])

    @cached_property
    def _without_breaks(self) -> tokenizers.Tokenizer:
        """Looks for control tokens first, and only then removes the breaks that hid some."""
        described = json.loads(self.backend.to_str())
        for token in described["added_tokens"]:
            token["normalized"] = False
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}]
        steps += filter(None, [described["normalizer"]])
        described["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return tokenizers.Tokenizer.from_str(json.dumps(described))


def _first_characters(tokens: list[str]) -> re.Pattern[str]:
    """Matches the first character of any that is long enough to be broken."""
    longer = [re.escape(token) for token in tokens if len(token) > 1]
    return re.compile(f"(?={'|'.join(longer) or '(?!)'}).", re.DOTALL)  # (?!) matches nothing


def _added_tokens(backend: tokenizers.Tokenizer) -> list[str]:
    """Those that are matched whole."""
    return [token.content for token in backend.get_added_tokens_decoder().values()]


def _end_of_turn(
    backend: tokenizers.Tokenizer, template: str | None, special: dict[str, str]
) -> int | None:
    """The control token that ends a reply in the template. A base model's EOS is often another."""
    try:
        after = ChatTemplate(template, special).after_a_reply().lstrip() if template else ""
    except InputError:  # that is reported if the template is used
        return None
    token = max(filter(after.startswith, _added_tokens(backend)), key=len, default=None)
    return backend.token_to_id(token) if token else None


def _load(folder: ModelFolder) -> tuple[tokenizers.Tokenizer, str | None, dict[str, str]]:
    """The vocabulary, the chat template and the special tokens. No code of the folder's is run."""
    # On import, it would warn of a missing PyTorch, which is not needed.
    logging.getLogger("transformers").addFilter(lambda x: "PyTorch was not found" not in str(x.msg))
    from transformers import TokenizersBackend  # AutoTokenizer rebuilds some by their model's type

    name = next((x for x in _VOCABULARIES if (folder.path / x).exists()), None)
    if name is None:
        raise InputError("it has no tokenizer.json, and no sentencepiece tokenizer.model")
    config = folder.json("tokenizer_config.json")
    llama = {"add_bos_token": True, "legacy": False}  # its defaults, for a sentencepiece file
    options = {key: config.get(key, usual) for key, usual in llama.items()}
    with plainly_named(folder.path) as plain:
        try:
            loaded = TokenizersBackend.from_pretrained(
                plain, vocab_file=str(plain / name), **options
            )
            backend = loaded.backend_tokenizer
            if name == "tokenizer.json":  # as it is, without tokens that only other files name
                backend = tokenizers.Tokenizer.from_file(str(plain / name))
            elif isinstance(backend.model, tokenizers.models.Unigram):
                _split_control_tokens(backend)
        except Exception as error:  # neither library raises a narrower type
            raise InputError(f"its {name} cannot be read: {first_line(error)}") from None
    backend.no_truncation()
    backend.no_padding()
    template = loaded.chat_template or ""
    template = template.get("default", "") if isinstance(template, dict) else template
    return backend, template.removeprefix("\ufeff") or None, loaded.special_tokens_map


def _split_control_tokens(backend: tokenizers.Tokenizer) -> None:
    """Unlike sentencepiece's own, a converted unigram model would find them in plain text."""
    starts = tokenizers.Regex(_first_characters(_added_tokens(backend)).pattern)
    split = tokenizers.pre_tokenizers.Split(starts, "merged_with_previous")
    steps = [*filter(None, [backend.pre_tokenizer]), split]
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
