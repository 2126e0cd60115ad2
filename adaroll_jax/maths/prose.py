"""Picks the answer out of a few sentences: a whole formula, and never a piece of one."""

import re
from typing import NamedTuple

from adaroll_jax.maths import units, wording

# Told from prices, as in "$5 and $6", by having no space inside its dollars and no digit after.
_DELIMITED = (
    r"\$\$[^$]+\$\$|(?<!\\)\$(?:(?!\s)[^$\n]+(?<![\s\\])| [^$\n]+ )\$(?!\d)"
    r"|\\[(\[](?:[^\\]|\\[^()\[\]])++\\[)\]]"
)
_SHORT_WORDS = r"(?i:a[mnst]|b[ey]|[dgnst]o|[hmw]e|hi|i[fnst]|my|o[fhknr]|u[ps]|rs|mr|ms|dr)"
# Letters that are maths: a function, a variable, a short product, or a name with an argument.
_LETTERS = (
    rf"{wording.FUNCTIONS}|{wording.GREEK}"
    r"|(?![aAI] +(?!or\b|and\b)[A-Za-z]{2}|a \d|[ap]\.m|i\.e|e\.g)[A-Za-z]"
    rf"|(?!{_SHORT_WORDS})[A-Za-z]{{2}}|[A-Za-z]++(?=[\d^_(]|[-+*/]\d)"
)
_SYMBOL = (
    r"[-+*/^=<>(){}\[\]|_%$&°±×÷·²³¹¼-¾¢-¥€₹–\u0302-\u0307\u0391-\u03c9\u2070-\u209f"
    r"\u1d40-\u1d61\u02b0-\u02e3\u2102-\u215e\u2200-\u22ff\u2a7d\u2a7e]"
)
# One piece of a formula. Punctuation counts only where it cannot end a clause: 0.5, 3:30, 5!.
_ATOM = (
    rf"(?>{_DELIMITED}|\\(?:text\w*|mathrm|mbox|begin|end)\{{[^{{}}]*\}}|\\[a-zA-Z]+|\\\S"
    rf"|\d+|(?<=[\d^_{{])[A-Za-z]+|(?<![A-Za-z'])(?<![A-Za-z]{{2}}[-/])(?:{_LETTERS})(?![A-Za-z]|'\w)"
    r"|(?<![A-Za-z.])\.(?=[\d\\])|(?<=\d)(?::(?=\d)|\.(?=\(\d)|!+(?! +[A-Z]))"
    r"|(?<=\.\d)\d*\.\.\.|(?<=\d{3})(?:\.\.\.|…)|(?<=\b[a-z])'(?=\()| : |(?<=\{[a-z]):"
    rf"|(?!(?<=[A-Za-z]{{2}})[-/][A-Za-z]|-[a-z]{{3}}){_SYMBOL})"
)
_RUN = re.compile(rf"{_ATOM}(?:,?[ \u00a0\u202f\u2009]*{_ATOM})*+")
_HAS_VALUE = re.compile(r"[\d²³¼-¾π∞∅ℝ]|\\[a-zA-Z]|\bpi\b|[\w)] ?[-+*/^=<>] ?[\w(]")  # noqa: RUF001
_GOES_ON = re.compile(r"[=+*/×÷<>≤≥≠^]|[-−–] |\\(?:times|cdot|div)|x \$?\d")
_ALTERNATIVE = re.compile(
    rf"(?: [a-z]+)?[,.;]? \(?(?:(?:but )?{wording.SECOND_THOUGHT.pattern}"
    r"|(?:but|though|although) it (?:could|might|may) (?:also )?be) |,? and ",
    re.IGNORECASE,
)
_CALCULATION = re.compile(r"\d[^=]*[^!<>]=")
_FOR_ALL = re.compile(r",? for (?:all|every|any|each)(?: [a-z]+){0,2} ")
_SENTENCE_END = re.compile(r"(?<!\b[A-Za-z])[.!?](?= |$)|\n")
_CLAUSE_END = re.compile(r"[.,;:!\n(—]| [-–] | (?:because|since|as|which|so)\b")
_COPULA = re.compile(r"\b(?:is|are|was|be|choose|pick|select)\b:? ")
_YES_OR_NO = re.compile(r"(?:yes|no) (?:it|they|s?he|we|there|th(?:e|is|at))\b", re.IGNORECASE)

# In order: markup that says nothing, and what replaces it.
_MARKUP = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"<<[^<>]*>>|</?[a-z_]{1,12}>|<\|\w+\|>|[`\"“”\r]", ""),
        ("’", "'"),  # noqa: RUF001
        (r"[ \t]+", " "),
        (r"(?<![\w)])\*\*|\*\*(?![\w(])|__", ""),
        (r"(?<!\S)([*_])(\S[^*_\n]*?)(?<! )\1(?!\w)", r"\2"),
        (r"(?m)^ ?(?:[-*•>]|#+) ", ""),
        (r"\b(?:negative|(?<=is )minus) (?=\d)", "-"),
        (r"\bfrom (?=\d+ to \d)", "between "),
        (rf"(?i)\A(?:[\s:,]|{wording.FILLER})+", ""),
    ]
]
_BRACKETS = re.compile(r"(?<=[\w$%.]) \(([^()\\]*)\)")


class Mention(NamedTuple):
    """A formula with its unit, and where it stands in the text."""

    text: str
    start: int
    end: int


def tidy(text: str) -> str:
    """Without Markdown, remarks in brackets, and opening words that add nothing."""
    for pattern, plain in _MARKUP:
        text = pattern.sub(plain, text)
    return _BRACKETS.sub(lambda found: "" if _is_remark(found[1]) else found[0], text).strip()


def is_one_formula(text: str) -> bool:
    return bool(_RUN.fullmatch(text.removesuffix(".")))


def is_delimited(formula: str) -> bool:
    return bool(re.search(_DELIMITED, formula))


def opens_with_value(text: str) -> bool:
    run = _RUN.match(text)
    return bool(run and _HAS_VALUE.search(run[0]))


def opens_with_answer(text: str) -> bool:
    """As opposed to a list of steps or a sentence."""
    if re.match(r"1[.)] +\w.*\n", text):
        return False
    clause = _CLAUSE_END.split(text)[0]
    is_short = bool(re.fullmatch(r"(?:(?:an?|the) )?[A-Za-z]+", clause)) and (
        not re.search(r"\d", first_sentence(text)) or clause.lower() in ("yes", "no")
    )
    return bool(
        _RUN.match(text) or wording.split_choice(text)[0] or _YES_OR_NO.match(text) or is_short
    )


def is_description(sentence: str) -> bool:
    """As in "the answer is a little under 9": words with no verb of their own lead to the value."""
    words = re.match(r"(?:[A-Za-z'-]+ )+(?=\W{0,2}\d)", sentence)
    has_clause = re.search(r"^that |^the \d|\b(?:is|are|be|equals|but|namely)\b|=|[,;:] ", sentence)
    return bool(words and not has_clause)


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text)[0]


def is_conclusion(sentence: str, text: str) -> bool:
    """Whether the sentence that opens `text` settles the matter, or only starts on the working."""
    rest = text[len(sentence) :].lstrip(".! ")
    return bool(re.search(r"\d", sentence) and rest.startswith("\n\n") and "=" not in rest)


def formula(text: str, *, is_first: bool) -> str:
    """The first or last formula. It is empty if the words around it take it back."""
    mentions = _mentions(text)
    if not is_first:
        mentions = [mention for mention in mentions if _HAS_VALUE.search(mention.text)] or mentions
    if not mentions or (is_first and mentions[0].start):
        return ""
    mention = mentions[0 if is_first else -1]
    before, after = text[: mention.start], text[mention.end :]
    if _CALCULATION.search(mention.text):  # the words before it speak of its first term
        return "" if wording.doubts(before) or wording.qualifies("", after) else mention.text
    return "" if wording.qualifies(before, after) else mention.text


def phrases(text: str, *, is_first: bool) -> list[str]:
    """The words that may be the answer: a sentence, its first clause, or what follows its verb."""
    sentences = [part.strip() for part in _SENTENCE_END.split(text) if part.strip()] or [""]
    sentence = sentences[0 if is_first else -1]
    clause, *others = _CLAUSE_END.split(sentence, maxsplit=1)
    after = text[len(clause) :] if is_first else "".join(others)
    if wording.SECOND_THOUGHT.match(after.lstrip(".,;:( ")) or text.rstrip().endswith("?"):
        return [sentence]
    found = [sentence, clause]
    *before, predicate = _COPULA.split(clause if is_first else sentence)
    if before and not wording.doubts(before[-1]) and not re.search(r"(?:not|n't) $", before[-1]):
        found.append(predicate)
    return found


def _is_remark(inside: str) -> bool:
    if wording.SECOND_THOUGHT.match(inside) or re.match(rf"(?:in )?{wording.FACTOR}|at ", inside):
        return False
    return "=" in inside or any(map(wording.is_word, re.findall("[A-Za-z]+", inside)))


def _mentions(text: str) -> list[Mention]:
    """Runs of symbols, with those that words join into one calculation, range or hedge."""
    mentions: list[Mention] = []
    for run in _RUN.finditer(text):
        if mentions and run.start() < mentions[-1].end:  # a part of the unit
            last, end = mentions[-1], max(run.end(), mentions[-1].end)
            mentions[-1] = Mention(last.text + text[last.end : end], last.start, end)
            continue
        if not re.search(r"[^\s().\[\]]", run[0]):
            continue
        end = units.end_of_unit(text, run.end())
        mention = Mention(text[run.start() : end], run.start(), end)
        if mentions and (joint := _joint(text, mentions[-1], mention)):
            last = mentions.pop()
            mention = Mention(last.text + joint + mention.text, last.start, mention.end)
        mentions.append(mention)
    return mentions


def _joint(text: str, left: Mention, right: Mention) -> str:
    """What stands between two mentions that are one formula, and otherwise nothing."""
    gap = text[left.end : right.start]
    if re.fullmatch(r"(?:[ /][A-Za-z]+){1,4} ", gap) and _GOES_ON.match(right.text):
        return " "
    if _FOR_ALL.fullmatch(gap) or wording.JOINS.fullmatch(gap):
        return gap
    if _ALTERNATIVE.fullmatch(gap):
        if gap.endswith(" and "):
            return " and "
        measures = [units.measure(mention.text) for mention in (left, right)]
        is_restated = all(measures) and measures[0] != measures[1]  # 120 minutes or 2 hours
        return "" if is_restated else " or "
    return ""
