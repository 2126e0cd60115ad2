"""The grader's quick part: finds the final answer, normalises it, and compares it with the gold."""

import re
from typing import NamedTuple

from adaroll_jax.maths import numbers, prose, wording
from adaroll_jax.maths.finding import Place, Statement, enclosed_answer, final_statement
from adaroll_jax.maths.normalising import Normalised, has_words, normalise, squeezed

LONGEST_FORMULA = 1000  # characters; a longer one matches only the same text

_WHOLE = re.compile("[0-9]{1,18}")
_WORDS = re.compile(r"\(?(?:(?:an?|the) )?([^\W\d_]+(?:[ '-][^\W\d_]{2,})*)\)?", re.IGNORECASE)
_IN_A_BASE = re.compile(r"(?=[A-Z]*\d)([0-9A-Z]+)_\{?\d+\}?")


class Formulas(NamedTuple):
    """Two pieces of LaTeX that only algebra can compare."""

    given: str
    answer: str


def quick_grade(
    response: str, answer: str, strict: bool = False, *, scraps: bool = False
) -> int | Formulas:
    """1 if the final answer of `response` is `answer`, 0 if it is not, or what is left to compare.

    The final answer is the last one that is marked by a box, answer tags, "####", "Answer:" or
    "the answer is". Without one, it is the last number or formula, or if `strict` there is none.
    With `scraps`, a very short response is read by its last number, whatever touches that.
    """
    if not strict and _WHOLE.fullmatch(response) and _WHOLE.fullmatch(answer):
        return int(int(response) == int(answer))  # as in most of arithmetic
    statement, answer = final_statement(response, strict), enclosed_answer(answer)
    if statement is None or not answer:
        return 0
    if statement == (answer, Place.WHOLE):
        return 1
    if max(len(answer), len(statement.text) * (statement.place is Place.WHOLE)) > LONGEST_FORMULA:
        return int(squeezed(statement.text) == squeezed(answer))

    gold = normalise(answer)
    if statement.place is Place.WHOLE:
        return _compare(normalise(statement.text), gold)
    if scraps and gold.value is not None and numbers.is_scrap(response):
        return int(numbers.last_number(response) == gold.value)
    return _compare_prose(statement, gold)


def _compare_prose(statement: Statement, gold: Normalised) -> int | Formulas:
    """The gold decides whether a letter, words or a formula is looked for, but never which."""
    text, is_first = statement.text, statement.place is Place.START
    letter, rest = wording.split_choice(text) if is_first else ("", text)
    if letter and gold.choice and (letter != gold.choice or not gold.formula):
        return int(letter == gold.choice)
    if letter and re.match(r"[^,;\n]", rest):  # "B) 40" and "B (40)"
        text = re.sub(r"^\(([^(),]*)\)(?=\.?$)", r"\1", rest)

    formula = prose.formula(text, is_first=is_first)
    is_worded = gold.choice or has_words(gold.whole) or _WORDS.fullmatch(gold.whole)
    if gold.value is None and (is_worded or not formula):
        phrases = [x for x in prose.phrases(text, is_first=is_first) if len(x) <= LONGEST_FORMULA]
        if any(_compare(normalise(phrase), gold) == 1 for phrase in phrases):
            return 1
    if not formula or len(formula) > LONGEST_FORMULA:
        return int(bool(letter) and letter == gold.choice)
    found = _compare(normalise(formula), gold)
    # A sum left in prose is not worked out, or repeating the question would earn the reward.
    if isinstance(found, Formulas) and gold.value is not None and not prose.is_delimited(formula):
        return 0
    return found


def _compare(given: Normalised, gold: Normalised) -> int | Formulas:
    if given.whole and squeezed(given.whole) == squeezed(gold.whole):
        return 1
    if given.choice and gold.choice:
        if given.choice != gold.choice or not (given.formula and gold.formula):
            return int(given.choice == gold.choice)
    elif not (given.formula and gold.formula):
        letters = {(x.choice or x.formula).upper() for x in (given, gold)}
        return int(len(letters) == 1 and letters != {""})
    if given.measures and gold.measures and given.measures != gold.measures:
        return 0
    if given.name and gold.name and given.name != gold.name:
        is_rearranged = given.value is None and gold.value is None  # y = 2x and x = y/2
        return Formulas(given.whole, gold.whole) if is_rearranged else 0
    if given.value is not None and gold.value is not None:
        return int(given.value == gold.value)

    ours, theirs = squeezed(given.formula), squeezed(gold.formula)
    in_a_base = _IN_A_BASE.fullmatch(theirs)  # the question names the base: 52 matches 52_8
    if ours in (theirs, in_a_base and in_a_base[1]):
        return 1
    words = [_WORDS.fullmatch(x.formula) for x in (given, gold)]
    if words[0] and words[1]:
        return int(words[0][1].lower() == words[1][1].lower())
    if has_words(given.formula) or has_words(gold.formula):
        return int(sorted(ours.lower().split(",")) == sorted(theirs.lower().split(",")))
    if "=" in ours + theirs:  # a name is then one side of an equation like any other
        return Formulas(*(f"{x.name} = {x.formula}".removeprefix(" = ") for x in (given, gold)))
    return Formulas(_for_algebra(given), _for_algebra(gold))


def _for_algebra(answer: Normalised) -> str:
    """The parser would misread a number such as `5e3` or `1,080`."""
    if answer.value is None:
        return answer.formula
    above, below = answer.value.as_integer_ratio()
    return str(above) if below == 1 else rf"\frac{{{above}}}{{{below}}}"
