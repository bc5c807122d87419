"""What the text in a cell means: a number, a label or nothing."""

import re
import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

MISSING = frozenset({"", ".", "na", "n/a", "#n/a", "nan", "null"})
SUMMARIES = frozenset({"total", "totals", "grand total", "sum", "mean", "average", "median"})
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y"), "1"),
    **dict.fromkeys(("false", "f", "no", "n"), "0"),
}

_IS_SUMMARY = re.compile(
    r"(?<![^\W_])(?:(?:sub)?totals?|sum|(?:geo?|g)?means?|average|avg|median|st\.? ?dev|std|sem"
    r"|standard (?:deviation|error)|variance|minimum|maximum|count|overall)(?![^\W_])"
).search
# These are also initials and names.
_MAY_BE_SUMMARY = re.compile(
    r"s\.?d\.?|s\.?e\.?(?:m\.?)?|n|min|max|var|range|all|iqr|(?:25|50|75)%|.*95 ?% ?ci.*"
    r"|(?:geo? ?)?%? ?(?:cv|rsd) ?\(?%?\)?"
).fullmatch

_GROUPED = {
    ".": r"[-+]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d*)?",
    ",": r"[-+]?[1-9]\d{0,2}(?:[. ']\d{3})+(?:,\d*)?",
}
_PLAIN = {mark: rf"[-+]?(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?" for mark in _GROUPED}
# 12,5 shows that the comma is the decimal mark. 1,234 does not: it may group thousands.
_EVIDENCE = {
    mark: re.compile(
        rf"^ *[<>]? *(?=[^\n]*[{mark}])(?!{_GROUPED[other]} *$)"
        rf"(?:{_PLAIN[mark]}|{_GROUPED[mark]}) *$",
        re.MULTILINE,
    )
    for mark, other in (".,", ",.")
}
_IS_GROUPED = {mark: re.compile(pattern).fullmatch for mark, pattern in _GROUPED.items()}
_IS_PLAIN = {mark: re.compile(pattern).fullmatch for mark, pattern in _PLAIN.items()}


def text(cell: Any) -> str:
    """A cell as trimmed text, with one spelling for accents and for whole numbers."""
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    return unicodedata.normalize("NFC", str(cell)).strip()


def fold(cell: Any) -> str:
    """The form in which names and keywords are compared."""
    return unicodedata.normalize("NFKC", text(cell)).casefold()


def joined(cells: Iterable[Any]) -> str:
    """The text cells, one a line, so that one search covers them all."""
    return unicodedata.normalize("NFKC", "\n".join(c for c in cells if isinstance(c, str)))


def decimal_marks(lines: str) -> set[str]:
    """The marks that some line uses in a way that can only be a decimal mark."""
    return {mark for mark, shows in _EVIDENCE.items() if mark in lines and shows.search(lines)}


def number(cell: Any, decimal: str) -> float | None:
    """The number in a cell, or None if it holds something else."""
    if isinstance(cell, Real | np.bool_):
        return float(cell)
    word = fold(cell).replace("\N{MINUS SIGN}", "-")
    if _IS_PLAIN[decimal](word):
        return float(word.replace(",", "."))
    if _IS_GROUPED[decimal](word):
        return float(re.sub(rf"[^-\d{decimal}]", "", word).replace(",", "."))
    return None


def is_number(cell: Any) -> bool:
    return any(number(cell, mark) is not None for mark in ".,")


def summaries(labels: Iterable[Any]) -> list[Any]:
    """Those of these distinct labels that name a statistic of the rest, such as Mean or SD."""
    words = {label: fold(label).rstrip(":") for label in labels}
    sure = [label for label, word in words.items() if _IS_SUMMARY(word)]
    unsure = [label for label, word in words.items() if _MAY_BE_SUMMARY(word)]
    others = [words[label] for label in words.keys() - {*sure, *unsure} if words[label]]
    numbered = all(any(map(str.isdigit, word)) for word in others)
    return sure + unsure if others and (sure or numbered) else []


def natural(label: str) -> list[Any]:
    """A sort key under which mouse2 comes before mouse10."""
    parts = re.split(r"([0-9]{1,18})", label)
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)]
