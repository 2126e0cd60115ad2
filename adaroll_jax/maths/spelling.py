"""One LaTeX spelling for each symbol, without the markup that only changes how it looks."""

import re
import unicodedata

from adaroll_jax.maths import wording

UPRIGHT = "\u00a0"  # the space that is left before what was set as text, and so is no variable

_SYMBOLS = {
    "minus sign, en dash": "-",
    "multiplication sign, middle dot, dot operator, asterisk operator": r"\cdot ",
    "division sign, fraction slash, division slash": "/",
    "less-than or equal to, less-than or slanted equal to": r"\le ",
    "greater-than or equal to, greater-than or slanted equal to": r"\ge ",
    "not equal to": r"\ne ",
    "almost equal to": r"\approx ",
    "plus-minus sign": r"\pm ",
    "infinity": r"\infty ",
    "union": r"\cup ",
    "intersection": r"\cap ",
    "set minus": r"\setminus ",
    "element of": r"\in ",
    "empty set": r"\emptyset ",
    "for all": r"\forall ",
    "divides": r"\mid ",
    "logical or": " or ",
    "logical and": " and ",
    "angle": r"\angle ",
    "horizontal ellipsis": "...",
    "double-struck capital r": r"\mathbb{R}",
    "double-struck capital z": r"\mathbb{Z}",
    "double-struck capital n": r"\mathbb{N}",
    "degree celsius": "°C",
    "degree fahrenheit": "°F",
    "masculine ordinal indicator": "°",
    "greek capital letter omega, ohm sign": r"\Omega ",
    "greek capital letter delta": r"\Delta ",
    "greek small letter lamda": r"\lambda ",
    "micro sign": r"\mu ",
    "mathematical left angle bracket": "(",
    "mathematical right angle bracket": ")",
}
_GREEK = ["alpha", "beta", "gamma", "delta", "theta", "mu", "pi", "rho", "sigma", "phi", "omega"]
_SYMBOLS |= {f"greek small letter {name}": rf"\{name} " for name in _GREEK}
_TO_LATEX = {
    ord(unicodedata.lookup(name)): latex
    for names, latex in _SYMBOLS.items()
    for name in names.split(", ")
}
_RAISED = re.compile(r"[²³¹\u2070-\u207f\u02b0-\u02e3\u1d43-\u1d5b]+")
_LOWERED = re.compile(r"[\u2080-\u209c]+")
_VULGAR = re.compile(r"[¼-¾⅐-⅞]")

_TEXT = r"text(?:bf|it|rm|sf|tt|normal|up)?|mathrm|mbox|hbox|emph|operatorname"
_STYLE = r"boldsymbol|bm|pmb|math(?:bf|it|sf|tt)|underline|num|(?:text)?color\{\w+\}"
_GROUPING = re.compile(rf"\\(?:(?P<text>{_TEXT})|(?P<style>{_STYLE})) ?\{{|\\.|[{{}}]")
_END = r"(?![a-zA-Z])"
_BARE = f"{wording.FUNCTIONS}|{wording.GREEK}"  # commands that are typed without a backslash
_BRACKETED = r"\((?:[^()]|\([^()]*\))*\)"

# In order: each spelling, and what it becomes.
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"\\\$|^\$(?=[^$]*$)|(?<=[-= ])\$(?=\d[^$]*$)(?<!\$.\$)", "¤"),
        (r"(?<!\\)\\[()\[\]]|\$", ""),
        (r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?= ?=)", ""),
        (r",\\! ?|\{,\}", ","),
        (rf"\\(?:left|right)\.|\\(?:left|right|middle|[bB]igg?[lrm]?){_END} ?|\\!", ""),
        (rf"\\(?:(?:display|text|script)style|limits|[lL]arge|small|bf|rm|it){_END}", ""),
        (rf"(?<!\\)\\[ ,;:>]|~|\\(?:q?quad|enspace|thinspace){_END}|\\hspace\{{[^{{}}]*\}}", " "),
        (rf"\\(?:[dtc]|nice|s)frac{_END}", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
        (r"\\frac *([\da-z])", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\}) *([\da-z])", r"\1{\2}"),
        (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
        (
            rf"\*\*|\\(?:times|ast|cdotp){_END}|\*|(?<=[\d)]) x (?=¤?[\d.(])|(?<=\d)x(?=\d)",
            r"\\cdot ",
        ),
        (rf"\\div{_END}", "/"),
        (rf"\\leq(?:slant)?{_END}|<=", r"\\le "),
        (rf"\\geq(?:slant)?{_END}|>=", r"\\ge "),
        (rf"\\neq{_END}|\\not ?=|(?<= )!=", r"\\ne "),
        (rf"\\lt{_END}", "<"),
        (rf"\\gt{_END}", ">"),
        (r"\+/-", r"\\pm "),
        (rf"\\(?:lor|vee){_END}", " or "),
        (rf"\\(?:land|wedge){_END}", " and "),
        (rf"\\[lr]?vert{_END}", "|"),
        (rf"\\colon{_END}", ":"),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\lbrack", "["),
        (r"\\rbrack", "]"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (rf"\\backslash{_END}", r"\\setminus "),
        (r"\\varnothing|\\\{ *\\\}|^\{ *\}$", r"\\emptyset "),
        (r"\\var(?=phi|epsilon|theta)", r"\\"),
        (rf"\\mathbb ([A-Z])|\\(R){_END}", r"\\mathbb{\1\2}"),
        (rf"\\[lc]?dots{_END}", "..."),
        (rf"\^ ?(?:\\circ|\{{ ?\\circ ?\}})|\\(?:text)?degree{_END}", "°"),
        (r"\{\}|\\(?=%)", ""),
        (r"\\textsuperscript", "^"),
        (r"(?<=\d)(?:\^\{\s*(?:st|nd|rd|th)\s*\}|\s*[-^]?\s*(?:st|nd|rd|th)\b)", ""),
        (r"(?<=\d)\u00a0([eE]) \{?([-+]?\d+)\}?$", r"\1\2"),
        (r"\\frac\{(\u00a0[^{}\d]+(?:\^\d)?)\}\{\u00a0([^{}]+)\}$", r"\1/\2"),  # a unit
        (r"\\AA\b", "angstrom"),
        (r"\\equiv(?!.*mod)", "="),
        (r"(^\\\{[^|:]*?)(?:\\mid(?![a-z])|[|:])", r"\1 \\mid "),
        (r"(?<=\d)\s*([apAP])\.?[mM]\b\.?", lambda time: f" {time[1].lower()}.m."),
        (rf"(?:√|(?<![\\a-z])sqrt) ?({_BRACKETED})", lambda root: rf"\sqrt{{{root[1][1:-1]}}}"),
        (r"√ ?(\d+(?:\.\d+)?|[a-z]|\\pi)", r"\\sqrt{\1}"),
        (r"∛ ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt[3]{\1}"),
        ("√", r"\\sqrt"),
        (r"\\sqrt ?(\d)", r"\\sqrt{\1}"),
        (rf"(?<![\\a-zA-Z])(?!(?<=\d\s)sec\b(?!\s?[(\\a-z]))({_BARE}){_END}", r"\\\1"),
        (r"(?<![\\a-zA-Z])(?:inf(?:inity|ty)?|oo)\b", r"\\infty "),
        (r"\+ ?(?=\\infty)", ""),
        (r"\^\((-?\w+)\)|\^(-\d+|\d\d+)", r"^{\1\2}"),
        (r"([\^_])\{\s*(\w)\s*\}(?!\d)", r"\1\2"),
        (r"\s\s+", lambda blanks: UPRIGHT if UPRIGHT in blanks[0] else " "),
    ]
]


def respell(text: str) -> str:
    """The same formula, and without a closing full stop."""
    text = " ".join(text.split()).strip("*`")
    if not text.isascii():
        text = _from_unicode(text)
    text = _unwrapped(text).strip()
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)  # type: ignore[call-overload]
    return re.sub(r"(?<!\.\.)(?<!\.m)\s*[.,;。]$", "", text.strip()).strip()


def _from_unicode(text: str) -> str:
    def plain(found: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", found[0])

    text = _RAISED.sub(lambda found: f"^{{{plain(found)}}}", text)
    text = _LOWERED.sub(lambda found: f"_{{{plain(found)}}}", text)
    text = _VULGAR.sub(lambda x: r"\frac{" + plain(x).replace("\u2044", "}{") + "}", text)
    text = re.sub(
        r"(?:\d[\u0304\u0305\u0307])+", lambda digits: rf"\overline{{{digits[0][::2]}}}", text
    )
    return unicodedata.normalize("NFKC", text.translate(_TO_LATEX))


def _unwrapped(text: str) -> str:
    """Without the commands that choose a font, or their braces, however they are nested."""
    closings: list[str] = []

    def replace(token: re.Match[str]) -> str:
        if token["text"] or token["style"]:
            closings.append(" " if token["text"] else "")
            return UPRIGHT if token["text"] else ""
        if token[0] == "{":
            closings.append("}")
        return closings.pop() if token[0] == "}" and closings else token[0]

    return _GROUPING.sub(replace, text)
