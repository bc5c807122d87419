"""Variables that keep their value from one data record to the next."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import torch

from ...compiler.expression import ONE, ZERO, Expr, as_expr, load, reading, where
from ..formulas import TIME, Formulas, expand, leaves, name_of, number
from .code import Program
from .records import Records, column, from_data

_EARLIER = ("kept", "previous")


class Memory:
    """``calls`` say at which records the code that sets a variable runs, if not at all."""

    def __init__(self, records: Records, program: Program, calls: Mapping[str, Expr]) -> None:
        self.records, self.program = records, program
        self.variables = dict(program.variables)
        for name, runs in calls.items():
            self.variables[name] = where(runs, self.variables[name], load("previous", name))
        self.definitions: dict[Expr, Expr] = {}
        for name in self.variables:
            zeroed = name in program.zeroed or name.startswith(("A_0(", "DADT("))
            self.definitions[load("kept", name)] = ZERO if zeroed else load("previous", name)
        self.recalled: dict[Expr, tuple[Expr, Expr]] = {}
        """For each previous value, where it is known, and its formula there."""

    def settled(self, outputs: Iterable[Expr], rows: pd.Series) -> list[Expr]:
        """The outputs at these rows, with no value left over from the record before."""
        records, outputs = self.records, self._carried(list(outputs))
        previous = leaves(outputs, "previous")
        recalled = {leaf: self._recall(leaf) for leaf in previous}
        for leaf, (known, value) in recalled.items():
            doubt = load("doubt", name_of(leaf))
            others = {
                x: y for x, (_, y) in recalled.items() if y.op != "constant" or y.value == y.value
            }
            trial = expand(outputs, others | {leaf: where(known, value, doubt)})
            one, other = (records.evaluate(trial, {doubt: x}) for x in (0.37, 1.9))
            used = ~np.isclose(one, other, 1e-12, 0, equal_nan=True).all(0) & rows.to_numpy()
            if used.any():
                raise self.program.refusal(
                    name_of(leaf),
                    f"keeps its value from the record before, at line "
                    f"{records.rows.index[used][0]} of the data. That is supported if it follows "
                    "from the data alone; or if the data say which of the subject's records sets "
                    "it, and it is not set from itself.",
                )
        return expand(outputs, {leaf: value for leaf, (_, value) in recalled.items()})

    def _carried(self, outputs: list[Expr]) -> list[Expr]:
        """A variable that follows from the data alone becomes a column."""
        needed = leaves(outputs := expand(outputs, self.definitions), *_EARLIER)
        formulas = {}
        for leaf in needed:
            if (name := name_of(leaf)) not in self.variables:
                raise self.program.refusal(name, "is not defined here, or is not supported.")
            (formulas[leaf],) = expand([self.variables[name]], self.definitions)
            needed += [x for x in leaves([formulas[leaf]], *_EARLIER) if x not in needed]
        while modelled := [k for k, x in formulas.items() if not _within(x, formulas)]:
            formulas = {leaf: x for leaf, x in formulas.items() if leaf not in modelled}
        before = {leaf: column(f"previous {name_of(leaf)}") for leaf in formulas}
        self.definitions |= before
        if formulas:
            self._carry([*map(name_of, formulas)], Formulas(expand(formulas.values(), before)))
        finals = {x: column(name_of(leaf)) for leaf, x in formulas.items() if x.operands}
        return expand(outputs, before | finals)

    def _carry(self, names: list[str], formulas: Formulas) -> None:
        """Go through the rows in order. A variable starts at 0, and passes between subjects."""
        rows, before = self.records.rows, [column(f"previous {name}") for name in names]
        inputs = [x for x in formulas.leaves if x not in before]
        history = [[number(0.0)] * len(names)]
        for row in torch.tensor(rows[list(map(name_of, inputs))].to_numpy(float).copy()):
            history.append(formulas(dict(zip(inputs + before, [*row, *history[-1]], strict=True))))
        table = np.array([[float(x) for x in row] for row in history])
        rows[list(map(name_of, before))], rows[names] = table[:-1], table[1:]

    def _recall(self, leaf: Expr) -> tuple[Expr, Expr]:
        """The variable's formula, with the data and amounts of the last record that set it."""
        if leaf in self.recalled:
            return self.recalled[leaf]
        records, name = self.records, name_of(leaf)
        self.recalled[leaf] = unknown = ZERO, as_expr(math.nan)
        (formula,) = self._carried([self.variables[name]])
        sets, fresh = _split(formula, leaf, reading([formula], [leaf]))
        if fresh is None or TIME in leaves([fresh]) or leaves([fresh], "eps"):
            return unknown
        rows, subject = records.rows, records.subject
        setting = pd.Series(records.evaluate([sets])[0] != 0, rows.index)
        known = setting.groupby(subject).shift(fill_value=False).groupby(subject).cummax()
        inner = {x: self._recall(x) for x in leaves([fresh], "previous")}
        (fresh,) = expand([fresh], {x: where(*y, math.nan) for x, y in inner.items()})
        if leaves([fresh], "earlier"):
            return unknown
        if not np.isfinite(records.evaluate([fresh])[0][setting]).all():
            return unknown

        def then(item: str) -> Expr:
            values, label = rows[item], f"{item} at the record that set {name}"
            held = values.where(setting).groupby(subject).ffill().groupby(subject).shift()
            rows[label] = held.fillna(values.groupby(subject).transform("first"))
            return column(item if rows[label].equals(values) else label)

        moved = {x: then(name_of(x)) for x in leaves([fresh], "column")}
        for state in leaves([fresh], "amount"):
            dosed = records.dose & (records.compartment == int(name_of(state)[2:-1]))
            jumps = (dosed | (rows["EVID"] >= 3)).groupby(records.moment).transform("any")
            if records.restarts or (jumps & setting & (rows["NEWIND"] == 2)).any():
                return unknown  # its time does not say which amount is meant
            moved[state] = load("earlier", f"{name_of(state)} at the record that set {name}")
            records.earlier[moved[state]] = state, then("TIME")
        rows[f"{name} is set"] = known.astype(float)
        (fresh,) = expand([fresh], {old: new for old, new in moved.items() if old is not new})
        self.recalled[leaf] = column(f"{name} is set"), fresh
        return self.recalled[leaf]


def _within(formula: Expr, carried: Mapping[Expr, Expr]) -> bool:
    return all(x.value[0] == "column" or x in carried for x in leaves([formula]))


def _split(formula: Expr, previous: Expr, readers: set[Expr]) -> tuple[Expr, Expr | None]:
    """Where the formula is not ``previous``, and its value there: None if that reads it."""
    if formula not in readers:
        return ONE, formula
    if formula is previous:
        return ZERO, ZERO
    if formula.op != "where" or not from_data(test := formula.operands[0]):
        return ONE, None
    (a, yes), (b, no) = (_split(x, previous, readers) for x in formula.operands[1:])
    if yes is None or no is None:
        return ONE, None
    return where(test, a, b), no if a is ZERO else yes if b is ZERO else where(test, yes, no)
