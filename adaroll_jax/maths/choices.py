"""The letter of a multiple-choice answer."""

import re

from adaroll_jax.maths import wording

_NAMED = r"(?:(?i:(?:the )?(?:option|choice|letter)) )?"
# A bare letter is a label only before punctuation or a reason: "A square" names no choice.
_LEADING = re.compile(
    rf"{_NAMED}(?:[(\[] ?([A-J]) ?[)\]][.:]?|\(?([a-e])\)[.:]?(?= |$)|([A-J]) ?[).:](?![A-Z])"
    r"|([A-J])(?:$|(?=\n|[,;] [a-z]| \((?![A-Z]\))| \d| [-–] [a-z]{3}| ?—"
    r"| (?:because|since|as|which|with|is (?:the )?(?:correct|right|answer))\b)))"
)
_TRAILING = re.compile(r"(.*\S) \((?:(?i:option|choice) )?([A-E])\)")
_ANOTHER = re.compile(
    rf"(?:^[,;/& ]*|(?:\band|{wording.SECOND_THOUGHT.pattern}) ){_NAMED}\(?[A-J]"
    r"(?![\w']| [a-z]{3})|(?<!\w)\(?[A-J]\)(?! is (?:wrong|incorrect|not))"
)
_DENIED = re.compile(r"(?:is|was) (?:wrong|incorrect|not)\b")


def split_choice(text: str) -> tuple[str, str]:
    """The letter and the text that goes with it. The letter is empty unless there is just one."""
    if label := _LEADING.match(text):
        letter, rest = "".join(label.groups("")).upper(), text[label.end() :].strip(" ")
        line = rest.partition("\n")[0]
        is_formula = re.match(r"[=^_+*]|\\c[au]p", line)
        if not (is_formula or _ANOTHER.search(line) or _DENIED.match(line)):
            return letter, rest
    elif (label := _TRAILING.fullmatch(text)) and not re.search(r"\b(?:[A-J]|not|or)\b", label[1]):
        return label[2], label[1]
    return "", text
