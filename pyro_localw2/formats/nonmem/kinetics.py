"""The compartments of an ADVAN, and their rates of change."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...compiler.expression import ZERO, Expr, load
from ..formulas import expand
from ..limits import MOST_STATES
from .abbreviations import Abbreviations
from .code import Program
from .stream import Record, Stream

# For each ADVAN of the library: does it have a depot, and how many other compartments?
_LIBRARY = {1: (0, 1), 2: (1, 1), 3: (0, 2), 4: (1, 2), 10: (0, 1), 11: (0, 3), 12: (1, 3)}
_TRANSLATORS = {1: (1, 2), 2: (1, 3, 4, 5, 6), 3: (1, 4, 6)}
_LINEAR, _GENERAL = (5, 7), (6, 8, 9, 13, 14, 15, 18)
_ATTRIBUTES = ["INITIALOFF", "NODOSE", "EQUILIBRIUM", "EXCLUDE", "DEFOBSERVATION", "DEFDOSE"]
_ATTRIBUTES += ["NOOFF"]
_Flows = dict[tuple[int, int], Expr]
"""Rate constants, from one compartment to another, or to 0 for the outside."""


def amount(number: int) -> Expr:
    return load("amount", f"A({number})")


@dataclass(frozen=True)
class Kinetics:
    """Compartments count from 1. ``dosed`` and ``observed`` are the defaults."""

    record: Record
    advan: int
    trans: int
    size: int
    dosed: int
    observed: int
    off: tuple[int, ...] = ()
    undosed: tuple[int, ...] = ()
    steady: bool = False
    """Whether ``$MODEL`` starts each subject at a steady state, by I_SS."""

    @property
    def general(self) -> bool:
        return self.advan in _GENERAL

    @property
    def states(self) -> list[Expr]:
        return [amount(i + 1) for i in range(self.size)]

    def scale_name(self, number: int, variables: Mapping[str, Expr]) -> str:
        central = self.advan in _LIBRARY and number == self.observed
        return "SC" if central and "SC" in variables else f"S{number}"

    def rates(self, program: Program) -> list[Expr]:
        def value(name: str) -> Expr:
            if name not in program.variables:
                needs = f"ADVAN{self.advan} TRANS{self.trans} needs {name}, which is never set."
                raise self.record.refusal(needs)
            return program.variables[name]

        if self.general:
            for name in (x for x in program.variables if x.startswith("DADT(")):
                if not 1 <= int(name[5:-1].partition(",")[0]) <= self.size:
                    raise program.refusal(name, f"is beyond the {self.size} compartments.")
            rates = [program.variables.get(f"DADT({i + 1})", ZERO) for i in range(self.size)]
        elif self.advan == 10:
            rates = [-value("VM") * amount(1) / (value("KM") + amount(1))]
        else:
            rates = [ZERO] * (self.size + 1)
            flows = self._named_flows(program) if self.advan in _LINEAR else self._flows(value)
            for (source, target), constant in flows.items():
                rates[source] -= constant * amount(source)
                rates[target] += constant * amount(source)
            rates = rates[1:]
        for number in self.off:  # being off makes no difference to one that only doses fill
            if expand([rates[number - 1]], {amount(number): ZERO})[0] is not ZERO:
                raise self.record.refusal(f"INITIALOFF is not supported for compartment {number}.")
        return rates

    def _named_flows(self, program: Program) -> _Flows:
        flows: _Flows = {}
        for name in (x for x in program.variables if re.fullmatch(r"K\d+T?\d+", x)):
            splits = [(name[1:i], name[i:].removeprefix("T")) for i in range(2, len(name))]
            pairs = {
                (int(a), int(b) % (self.size + 1))
                for a, b in splits
                if re.fullmatch(r"[1-9]\d*,(0|[1-9]\d*)", f"{a},{b}")
                and int(a) <= self.size
                and int(b) <= self.size + 1
            }
            if len(pairs) > 1 or pairs & flows.keys():
                raise program.refusal(name, "is ambiguous. Name each flow once, as in K1T12.")
            flows |= dict.fromkeys(pairs, program.variables[name])
        return flows

    def _flows(self, value: Callable[[str], Expr]) -> _Flows:
        depot, count = _LIBRARY[self.advan]
        c, trans = depot + 1, self.trans
        others = range(c + 1, c + count)
        if trans == 1:
            k = value("K")
            out, back = ([value(x.format(c, p)) for p in others] for x in ("K{0}{1}", "K{1}{0}"))
        elif trans <= 4:
            v = value(f"V{c}" if trans == 4 else "V")
            flows = [value("Q" if count == 2 else f"Q{p}") for p in others]
            volumes = [value(f"V{p}") if trans == 4 else value("VSS") - v for p in others]
            k, out = value("CL") / v, [q / v for q in flows]
            back = [q / volume for q, volume in zip(flows, volumes, strict=True)]
        elif count == 2:
            a, b = value("ALPHA"), value("BETA")
            ratio = value("AOB") if trans == 5 else None
            back = [value(f"K{c + 1}{c}") if ratio is None else (ratio * b + a) / (ratio + 1)]
            k = a * b / back[0]
            out = [a + b - back[0] - k]
        else:
            a, b, g = map(value, ("ALPHA", "BETA", "GAMMA"))
            second, third = back = [value(f"K{p}{c}") for p in others]
            k = a * b * g / (second * third)
            far = a * b + a * g + b * g + third * (third - a - b - g) - k * second
            far /= second - third
            out = [a + b + g - k - far - second - third, far]
        constants = {(1, 2): value("KA")} if depot else {}
        constants |= {(c, p): x for p, x in zip((0, *others), (k, *out), strict=True)}
        return constants | {(p, c): x for p, x in zip(others, back, strict=True)}


def read_kinetics(stream: Stream, names: Abbreviations) -> Kinetics:
    record, chosen = stream.single("SUBROUTINES"), {"TRANS": 1}
    code = re.sub(r"\b(ADVAN|TRANS)[ =]*(?:\1)?(?=\d)", r"\1", record.code)
    for key, _ in record._replace(text=code).options():
        if match := re.fullmatch(r"(ADVAN|TRANS)(\d{1,3})", key):
            chosen[match[1]] = int(match[2])
        elif not re.fullmatch(r"((SS)?A?TOLC?|SS)?\d*|DES|DP|DOUBLE|SUB\w*", key):  # tolerances
            raise record.refusal(f"{key} is not supported.")
    advan, trans = chosen.get("ADVAN", 0), chosen["TRANS"]
    if advan not in (*_LIBRARY, *_LINEAR, *_GENERAL):
        raise record.refusal(f"ADVAN{advan} is not supported." if advan else "there is no ADVAN.")
    if trans not in (_TRANSLATORS[_LIBRARY[advan][1]] if advan in _LIBRARY.keys() - {10} else (1,)):
        raise record.refusal(f"TRANS{trans} does not go with ADVAN{advan}.")
    for name, wanted in (("MODEL", advan not in _LIBRARY), ("DES", advan in _GENERAL)):
        if bool(stream.records[name]) != wanted:
            raise record.refusal(f"ADVAN{advan} {'needs' if wanted else 'takes no'} ${name}.")
    if advan in _LIBRARY:
        return Kinetics(record, advan, trans, sum(_LIBRARY[advan]), 1, _LIBRARY[advan][0] + 1)
    compartments, steady = _compartments(stream.records["MODEL"])
    for number, words in enumerate(compartments, 1):
        for word in (x for x in words if x not in _ATTRIBUTES):
            names.label(word, number, "A", "DADT", "A_0")

    def having(word: str) -> tuple[int, ...]:
        return tuple(i for i, words in enumerate(compartments, 1) if word in words)

    undosed = having("NODOSE")
    dosable = [i for i in (*having("DEPOT"), *range(1, len(compartments) + 1)) if i not in undosed]
    dosed = (*having("DEFDOSE"), *dosable, 1)[0]
    observed = (*having("DEFOBSERVATION"), *having("CENTRAL"), 1)[0]
    size, off = len(compartments), having("INITIALOFF")
    return Kinetics(record, advan, trans, size, dosed, observed, off, undosed, steady)


def _compartments(records: list[Record]) -> tuple[list[list[str]], bool]:
    """The name and the attributes of each, and whether they start at a steady state."""
    compartments, count, steady = list[list[str]](), 0, False
    for record in records:
        text = re.sub(r"\b(N[CPE]\w*|I_SS)[ \t]+(?=\d)", r"\1=", record.code)
        for key, value in record._replace(text=text).options():
            if key[2:] and "COMPARTMENT".startswith(key):
                words = re.findall(r"""\"[^"]*"|'[^']*'|[^\s,()]+""", value)
                compartments.append([_attribute(word) for word in words])
            elif key.startswith("NC") and re.fullmatch(r"\d{1,6}", value):
                count = int(value)
            elif key == "I_SS" and value in ("0", "1", "3"):
                steady = value != "0"
            elif not (key.startswith("NP") or (key.startswith("NE") and value == "0")):
                raise record.refusal(f"{key} is not supported. Write each as COMP=(NAME).")
        if refused := {"EQUILIBRIUM", "EXCLUDE"} & set().union(*compartments):
            raise record.refusal(f"{min(refused)} is not supported.")
    if not 0 < max(count, len(compartments)) <= MOST_STATES:
        raise records[0].refusal(f"there must be from 1 to {MOST_STATES:,} compartments.")
    return compartments + [[]] * (count - len(compartments)), steady


def _attribute(word: str) -> str:
    """The attribute that a word abbreviates, or else the name that it is."""
    return next((x for x in _ATTRIBUTES if word[2:] and x.startswith(word)), word.strip("\"'"))
