"""The English around a value: words that change what it means, and the letter of a choice."""

import re

OR = r"or\b(?:,? (?:maybe|perhaps|possibly|else|even|rather|probably|it is|it \w+ be),?)*"
# What may come between "the answer is" and the answer.
FILLER = (
    r"(?:therefore|thus|then|hence|actually|indeed|clearly|simply|just|exactly|still|also|now"
    r"|about|approximately|roughly|around|probably|equal to|given by|as follows|a total of)\b"
)
ASIDE = (
    r"(?:(?:sanity |double[- ]|quick )?check(?:ing)?|verif(?:y|ying|ication)|notes?|remarks?"
    r"|explanation|why|tips?|references?|footnotes?|p\.s\.)(?:[*_]*:|[^\n.=]{0,30}$)"
)
FUNCTIONS = r"(?:sqrt|pi|(?:arc)?(?:sin|cos|tan)h?|sec|csc|cot|log|ln|exp)"
GREEK = r"(?:alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|tau|phi|omega)"
SCALES = r"(?:dozen|hundred|thousand|lakh|million|crore|billion|trillion)"
# Straight after a number, these make it another number.
FACTOR = (
    rf"(?:{SCALES}(?:th)?s?|squared|cubed|factorial|and an? (?:half|third|quarter)"
    r"|halves|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s|to the \w+ power"
    r"|repeating|recurring)\b"
)

_NEGATION = r"(?:\b(?:not|never|cannot|neither|nor|no way|no longer|unlikely|impossible)|n't)\b"
_BELIEF = r"\b(?:think|believe|true|case|sure|certain|clear|mean|say|claim|conclude|follow|know)\b"
_CLAUSE_END = re.compile(r"[.,;:!?\n—]|\b(?:but|so|because|since|therefore|thus|hence)\b", re.I)
_DOUBT = re.compile(
    rf"{_NEGATION}.*{_BELIEF}"
    r"|\b(?:if\b(?!.*\bthen\b)|(?:whether|unless|suppose|doubt|no way|false that)\b)"
    r"|\b(?:wrong|incorrect|mistake|error|tempting)(?: to\b|\W*$)"
    r"|\b(?:not|rather than|instead of) $"
    r"|\b(?:eliminat|reject|discard|exclud|guess|assum|tried|try)\w*(?: [a-z]+){0,2} ?$",
    re.IGNORECASE,
)
# "Those who did not pass are 12" denies nothing: a verb of its own follows the negation.
_DENIAL = re.compile(rf"{_NEGATION}(?!.*\b(?:is|are|was|were|equals)\b)", re.IGNORECASE)
_BOUND_OR_OPERATION = re.compile(
    r"\b(?:than(?: or equal to)?|at (?:least|most)|up to|over|under|above|below|beyond|between"
    r"|exceed(?:s|ing)?|except(?: for)?|excluding|(?:anything|all|number) but|almost|nearly"
    r"|(?:least|most) as \w+ as|(?:upper|lower) bound (?:is|of)|unlike|either|(?<=[a-z][a-rt-z] )or"
    r"|(?:instead|short|upwards|in excess|out) of|(?:differ\w*|distinct|apart|far) from|unequal to"
    r"|(?:bounded|divided|multiplied|divisible) by|rules? out|twice|double|triple|plus|minus"
    r"|negative|mod(?:ulo)?|root|(?:half|third|quarter|root|square|cube|power|multiple|factor"
    r"|divisor|reciprocal|log|logarithm|sine|cosine|tangent|factorial) of|to the(?: power)?)"
    r"(?: about| approximately)?[ :]*$",
    re.IGNORECASE,
)
_TAKEN_BACK = re.compile(
    r"(?: [a-z]+){0,2}?,? \(?(?:(?:or|and) (?:more|less|fewer|greater|higher|lower|above|below|over"
    r"|under|up|so|larger|smaller|bigger|not|something)\b|at (?:least|most)\b(?! \w)"
    r"|(?:is|was|would be) (?:wrong|incorrect|impossible|too\b|ruled out|not\b)"
    r"|(?:isn't|cannot be|can't be|does not work|doesn't work|fails|failed)\b"
    r"|(?:which|but (?:it|that|this)) "
    r"(?:fail|is (?:wrong|incorrect|impossible)|does(?: not|n't) work))"
    r"| (?:plus|minus|times|over|divided by|multiplied by|(?:more|less) than) (?:[a-z]|pi)\b(?! \w)"
    r"| ?\?",
    re.IGNORECASE,
)

# Between two values, these make each of them only a part of the answer.
JOINS = re.compile(
    r" (?:to|through|out of|in|over|plus|minus|times|choose|mod(?:ulo)?|(?:divided|multiplied) by"
    r"|(?:raised )?to the(?: power(?: of)?)?|(?:times )?(?:the )?(?:square )?root(?: of)?"
    r"|(?:with )?(?:a )?remainder(?: of)?) ",
    re.IGNORECASE,
)
DENIES_A_MARK = re.compile(
    rf"(?:{_NEGATION}(?: be| equal(?: to)?)?|answer is (?:(?:\w+ ){{1,2}}than|at (?:least|most)))"
    r"(?:[ $*]|\\[(\[]){0,6}$"
)
# "The answer is correct" and "Check the answer:" speak of an answer that was already given.
REMARK = re.compile(
    r" (?:indeed |also )?(?:correct|verified|confirmed|consistent|reasonable|valid|unchanged"
    r"|the same|rounded|expressed|in|right(?=[,.] \w| because| since))\b"
)
CHECKING = re.compile(r"\b(?:check|verify|confirm|test)(?:ing)? (?:the|our|my|this) $", re.I)
RETRACTION = re.compile(
    r"(?<=[.,;!?\n—]) ?(?:(?:but |no |oh )?wait\b(?!,? let)|no[,!]|oops|actually\b"
    r"|correction|scratch that|I mean|sorry)"
    r"|\b(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right|a mistake)",
    re.IGNORECASE,
)
# After a full answer, these offer a second one.
SECOND_THOUGHT = re.compile(
    rf"(?:\b{OR}|\b(?:maybe|perhaps|possibly|alternatively)\b,?(?: it(?:'s| is))?"
    r"|\b(?:could|might|may) (?:also )?be)",
    re.IGNORECASE,
)

_NAMED = r"(?:(?i:(?:the )?(?:option|choice|letter)) )?"
# A bare letter is a label only before punctuation or a reason: "A square" names no choice.
_LEADING = re.compile(
    rf"{_NAMED}(?:[(\[] ?([A-J]) ?[)\]][.:]?|\(?([a-e])\)[.:]?(?= |$)|([A-J]) ?[).:](?![A-Z])"
    r"|([A-J])(?:$|(?=\n|[,;] [a-z]| \((?![A-Z]\))| \d| [-–] [a-z]{3}| ?—"
    r"| (?:because|since|as|which|with|is (?:the )?(?:correct|right|answer))\b)))"
)
_TRAILING = re.compile(r"(.*\S) \((?:(?i:option|choice) )?([A-E])\)")
_ANOTHER = re.compile(
    rf"(?:^[,;/& ]*|(?:\band|{SECOND_THOUGHT.pattern}) ){_NAMED}\(?[A-J]"
    r"(?![\w']| [a-z]{3})|(?<!\w)\(?[A-J]\)(?! is (?:wrong|incorrect|not))"
)
_DENIED = re.compile(r"(?:is|was) (?:wrong|incorrect|not)\b")


def doubts(before: str) -> bool:
    """Whether the clause that `before` ends in withholds belief from what comes next."""
    return bool(_DOUBT.search(_CLAUSE_END.split(before)[-1]))


def qualifies(before: str, after: str) -> bool:
    """Whether the words around a value deny it, make it a bound, or operate on it."""
    clause = _CLAUSE_END.split(re.sub(r"(?:(?<=not),)?[: ]*$", "", before[-200:]))[-1]
    return bool(
        _DENIAL.search(clause)
        or _DOUBT.search(clause)
        or _BOUND_OR_OPERATION.search(before[-60:])
        or _TAKEN_BACK.match(after)
    )


def is_word(letters: str) -> bool:
    """As opposed to a product such as `xyz` or `mgh`, or the name of a figure such as `ABC`."""
    return bool(
        re.fullmatch(r"[A-Za-z][a-z]{2,}", letters)
        and re.search("[aeiouy]", letters.lower())
        and not re.fullmatch(rf"[abcxyz]+|{FUNCTIONS}|{GREEK}", letters)
    )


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
