"""Other names for things in code: those of ``$ABBREVIATED``, and the labels of NONMEM 7.5."""

import re
from collections.abc import Mapping

from ...compiler.expression import ZERO, Expr, equal, where
from ...compiler.operations import ELEMENTWISE
from .stream import Record, Stream

_STRING = r"""("[^"]*"|'[^']*'|(?:[^\s=(]|\([^)]*\))+)"""
_REPLACE = re.compile(rf"\bREP\w*\s+{_STRING}\s*=\s*{_STRING}")
_LONGEST = 1000


class Abbreviations:
    """``replacements`` are of text. A selection is as in ``ETA(OCC)=ETA(2,3)``."""

    def __init__(self, stream: Stream) -> None:
        self.replacements: dict[str, str] = {}
        self.selections: dict[str, tuple[Record, list[str]]] = {}
        self.integers: set[str] = set()
        self.protect = False
        for record in stream.records["ABBREVIATED"]:
            for old, new in _REPLACE.findall(record.code):
                self._replace(record, "".join(old.strip("\"'").split()), new.strip("\"'"))
            rest = _REPLACE.sub("", record.code)
            options, *declared = re.split(r"\bDEC(?:L|LA|LAR|LARE)?\b", rest)
            for word in re.findall(r"\b(?:FUN|VEC|REP)\w*", options):
                raise record.refusal(f"{word} is not supported, or is mistyped.")
            self.protect |= bool(re.search(r"\bPRO", options))
            self.integers.update(re.findall(r"(?:INTEGER|DOWHILE)\s+(\w+)", " ".join(declared)))

    def _replace(self, record: Record, old: str, new: str) -> None:
        left, right = (re.fullmatch(r"([A-Z]\w*)(?:\((.*)\))?", x, re.S) for x in (old, new))
        if left is None or len(new) > _LONGEST or "\n" in new:
            raise record.refusal(f"REPLACE {old} is not supported. Write it out.")
        if not (left[2] and right and re.search(r"[,:]|\dTO|\sTO\s", right[2] or "")):
            self.replacements[old] = new
            return
        names, targets = left[2].split(","), [f"{right[1]}({x})" for x in _series(record, right[2])]
        if len(names) == 1:
            self.selections[old] = record, targets
        elif len(names) == len(targets):
            self.replacements |= {f"{left[1]}({x})": y for x, y in zip(names, targets, strict=True)}
        else:
            raise record.refusal(f"REPLACE {old} has {len(names)} names for {len(targets)} values.")

    def label(self, label: str, number: int, *arrays: str) -> None:
        self.replacements |= {f"{array}({label})": f"{array}({number})" for array in arrays}

    def alias(self, reference: str) -> str | None:
        """The name that stands for, say, ``ETA(1)``."""
        names = (old for old, new in self.replacements.items() if new == reference)
        return next((name.replace("(", "_").rstrip(")") for name in names), None)

    def written_out(self, code: str) -> str:
        def replaced(match: re.Match[str]) -> str:
            if (whole := "".join(match[0].split())) in self.replacements:
                return self.replacements[whole]
            return re.sub(r"\w+", lambda word: self.replacements.get(word[0], word[0]), match[0])

        return re.sub(r"\b[A-Z]\w*([ \t]*\([ \t]*\w+[ \t]*\))?", replaced, code)

    def selected(self, known: Mapping[str, Expr]) -> dict[str, Expr]:
        """Each selection as a formula. Its subscript is a data item, or has one beside a _."""
        formulas = {}
        for name, (record, targets) in self.selections.items():
            word = name[name.index("(") + 1 : -1]
            parts = [word, *(x for i in re.finditer("_", word) for x in _around(word, i.start()))]
            if (item := next((known[x] for x in parts if x in known), None)) is None:
                raise record.refusal(f"{name} names no data item to select by.")
            formulas[name] = ZERO
            for number, target in enumerate(targets, 1):
                if target not in known and not target.endswith("(0)"):
                    raise record.refusal(f"there is no {target}.")
                chosen = equal(ELEMENTWISE["trunc"](item), number)
                formulas[name] = where(chosen, known.get(target, ZERO), formulas[name])
        return formulas


def _around(word: str, position: int) -> tuple[str, str]:
    return word[:position], word[position + 1 :]


def _series(record: Record, text: str) -> list[int]:
    """The numbers of a list such as ``1, 4 TO 10 BY 3``."""
    numbers: list[int] = []
    for part in filter(str.strip, text.split(",")):
        pattern = r"(\d{1,3})(?:(?:TO|:)(\d{1,3})(?:BY(-?[1-9]\d*))?)?"
        match = re.fullmatch(pattern, part.replace(" ", ""))
        if match is None:
            raise record.refusal(f"{part.strip()!r} is no number, and no range such as 4 TO 8.")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        first, last = (max(first, last), min(first, last)) if step < 0 else (first, last)
        way = 1 if last >= first else -1
        numbers += range(first, last + way, way * abs(step))
    return numbers
