"""Where a reply thinks. The grader, the stop strings and the parser of tool calls all ask here.

`opened` says that the prompt began the thinking, as the templates of R1 and Qwen3-Thinking do.
"""

import re

_NAMES = "(?:think|thinking|thought|reasoning|scratchpad)"
_CLOSING = re.compile(rf"<(/){_NAMES}>", re.IGNORECASE)
# Outside thinking, a tag inside a tool's argument is only text. That is a JSON string, or in tags.
_ARGUMENT = r'(?<=[:\[,]) ?"(?:[^"\\\n]|\\.)*+"|<parameter=(?s:(?!</?parameter).)*+</parameter>'
_TAG_OR_STRING = re.compile(rf"<(/?){_NAMES}>|{_ARGUMENT}", re.IGNORECASE)
_OPENS_AT_THE_END = re.compile(rf"<{_NAMES}>\s*\Z", re.IGNORECASE)


def opens_thinking(prompt: str) -> bool:
    """Only its end counts, since an instruction may name the tag."""
    return bool(_OPENS_AT_THE_END.search(prompt))


def is_thinking(reply: str, opened: bool = False) -> bool:
    """Whether the reply ends inside its thinking."""
    return _spoken_parts(reply, opened) is None


def spoken(reply: str, opened: bool = False) -> str:
    """The reply without its thinking. One that never stops thinking has said nothing."""
    return "\n".join(_spoken_parts(reply, opened) or [])


def _spoken_parts(reply: str, thinking: bool) -> list[str] | None:
    parts, start, at = list[str](), 0, 0
    while found := (_CLOSING if thinking else _TAG_OR_STRING).search(reply, at):
        at = found.end()
        if found[1] is None:
            continue
        if not thinking:  # a closing tag alone says that all before it was thinking
            parts = [] if found[1] else [*parts, reply[start : found.start()]]
        start, thinking = at, not found[1]
    return None if thinking else [*parts, reply[start:]]
