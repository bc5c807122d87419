"""The tables of a PEtab problem, in the form of version 2, with each formula as an expression."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonschema
import pandas as pd
import sympy
import yaml
from petab.v1.math import sympify_petab
from petab.v1.yaml import load_yaml, validate_yaml_syntax

from ...compiler.expression import Expr, as_expr, where
from ...compiler.operations import ELEMENTWISE
from ..formulas import TIME
from ..limits import DEEPEST, check_size
from ..sbml.mathml import FUNCTIONS, symbol

_MEGABYTES, _LONGEST_FORMULA = 50, 20_000
_COLUMNS = {
    "parameter": ["parameterId", "estimate"],
    "observable": ["observableId", "observableFormula", "noiseFormula"],
    "measurement": ["observableId", "time", "measurement"],
    "condition": ["conditionId"],
    "experiment": ["experimentId", "time"],
    "mapping": ["petabEntityId"],
}
_IN_SBML = {"Add": "plus", "Mul": "times", "Pow": "power", "Equality": "eq", "Unequality": "neq"}
_IN_SBML |= {"StrictLessThan": "lt", "StrictGreaterThan": "gt", "LessThan": "leq"}
_IN_SBML |= {"GreaterThan": "geq", "Piecewise": "piecewise"}
_OTHERS: dict[str, Callable[..., Expr]] = {
    "log": lambda x, base=None: FUNCTIONS["log"](base, x) if base else FUNCTIONS["ln"](x),
    "sign": ELEMENTWISE["sign"],
    "ITE": where,
}


@dataclass(frozen=True)
class Row:
    place: str
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.place}: {problem}")

    def number(self, column: str, default: float | None = None) -> float:
        if not self[column] and default is not None:
            return default
        if (value := as_number(self[column])) is None:
            raise self.refusal(f"{column} is {self[column][:40]!r}, which is no number.")
        return value

    def formula(self, text: str) -> Expr:
        """PEtab's own grammar parses it, and nothing in it is run or worked out."""
        if (value := as_number(text)) is not None:
            return as_expr(value)
        if re.fullmatch(r"[A-Za-z_]\w*", text) and text not in ("time", "true", "false"):
            return symbol(text)
        if len(text) > _LONGEST_FORMULA or text.count("^") > DEEPEST:
            raise self.refusal(f"the formula is past the limit of {_LONGEST_FORMULA:,} characters.")
        # As symbols, numbers are never worked out: 9^9^9^9 would take for ever.
        numbers = r"(?<![\w.])(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
        values = [float(x[0]) for x in re.finditer(numbers, text)]
        count = iter(range(len(values)))
        coded = re.sub(numbers, lambda _: f"_number_{next(count)}", text.replace("**", "^"))
        try:
            return _translated(sympify_petab(coded, evaluate=False), values)
        except (ValueError, TypeError, AssertionError, KeyError, RecursionError) as error:
            raise self.refusal(f"{text[:80]!r} is no formula of PEtab's ({error}).") from None


def as_number(text: str) -> float | None:
    try:
        return None if math.isnan(value := float(text)) or "_" in text else value
    except ValueError:
        return None


def _translated(node: Any, numbers: list[float]) -> Expr:
    if isinstance(node, sympy.Symbol):
        if node.name.startswith("_number_"):
            return as_expr(numbers[int(node.name[8:])])
        return TIME if node.name == "time" else symbol(node.name)
    if not node.args:
        return as_expr(float(bool(node) if node in (sympy.true, sympy.false) else node))
    kind = type(node).__name__
    parts = [x for pair in node.args for x in pair] if kind == "Piecewise" else node.args
    name = _IN_SBML.get(kind, re.sub("^a(?=sin|cos|tan|sec|csc|cot)", "arc", kind.lower()))
    return (_OTHERS.get(kind) or FUNCTIONS[name])(*(_translated(x, numbers) for x in parts))


Changes = dict[str, tuple[Row, Expr]]


@dataclass
class Tables:
    version: int
    model: Path
    parameters: dict[str, Row]
    observables: dict[str, Row]
    measurements: list[Row]
    """Each has an ``experimentId``."""
    aliases: dict[str, str]
    experiments: dict[str, dict[float, Changes]] = field(default_factory=dict)
    """The changes at the start of each period. One that starts at -inf runs to a steady state."""


def read_tables(path: Path) -> Tables:
    check_size(path, 1)
    try:
        if re.search(rb"[\s\[,]\*\w", path.read_bytes()):
            raise TypeError("it has aliases, which can multiply without end. Write them out.")
        if not isinstance(config := load_yaml(path), dict):
            raise TypeError("it has no keys.")
        validate_yaml_syntax(config)
    except (yaml.YAMLError, jsonschema.ValidationError, AttributeError, TypeError) as error:
        cause = getattr(error, "message", str(error))[:200]
        raise ValueError(f"{path.name} is not the YAML file of a PEtab problem: {cause}") from None
    version = int(str(config["format_version"])[0])
    if version == 1:
        config |= {**config["problems"][0], "parameter_files": config["parameter_file"]}
        models = [x for problem in config["problems"] for x in problem["sbml_files"]]
    else:
        models = [x["location"] for x in config["model_files"].values() if x["language"] == "sbml"]
    if len(models) != 1 or len(config.get("model_files", models)) != 1 or config.get("extensions"):
        raise ValueError(f"{path.name} must have one model, in SBML, and no extensions.")
    rows = {kind: list(_rows(path, kind, config.get(f"{kind}_files") or [])) for kind in _COLUMNS}
    if not rows["measurement"]:
        raise ValueError(f"{path.name} has no measurement.")
    aliases = {
        x["petabEntityId"]: x["modelEntityId"] for x in rows["mapping"] if x["modelEntityId"]
    }
    parameters, observables = (_by_id(rows[x], f"{x}Id") for x in ("parameter", "observable"))
    model = _beside(path, models[0])
    tables = Tables(version, model, parameters, observables, rows["measurement"], aliases)
    conditions: dict[str, Changes] = {"": {}}
    for row in rows["condition"]:
        wide = {k: x for k, x in row.cells.items() if k not in ("conditionId", "conditionName")}
        changes = conditions.setdefault(row["conditionId"], {})
        texts = wide if version == 1 else {row["targetId"]: row["targetValue"]}
        for target, text in texts.items():
            _add(changes, {aliases.get(target, target): (row, row.formula(text))} if text else {})
    periods = [
        (x, x["experimentId"], x.number("time"), x["conditionId"]) for x in rows["experiment"]
    ]
    for row in tables.measurements if version == 1 else ():
        before, during = row["preequilibrationConditionId"], row["simulationConditionId"]
        name = row.cells["experimentId"] = f"{during} after {before}" if before else during
        if name not in tables.experiments:
            tables.experiments[name] = {}
            periods.append((row, name, 0.0, during))
            if before:
                periods.append((row, name, -math.inf, before))
    for row, name, time, condition in periods:
        if condition not in conditions:
            raise row.refusal(f"there is no condition {condition!r}.")
        _add(tables.experiments.setdefault(name, {}).setdefault(time, {}), conditions[condition])
    for row in tables.measurements:
        if row["experimentId"] not in (*tables.experiments, ""):
            raise row.refusal(f"there is no experiment {row['experimentId']!r}.")
        if row["observableId"] not in tables.observables:
            raise row.refusal(f"there is no observable {row['observableId']!r}.")
    return tables


def _add(changes: Changes, more: Changes) -> None:
    for target in changes.keys() & more.keys():
        raise more[target][0].refusal(f"{target!r} is set twice at one time.")
    changes |= more


def _by_id(rows: list[Row], column: str) -> dict[str, Row]:
    by_id: dict[str, Row] = {}
    for row in rows:
        if by_id.setdefault(row[column], row) is not row:
            raise row.refusal(f"{row[column]!r} is listed twice.")
    return by_id


def _beside(path: Path, name: str) -> Path:
    if "://" in name:
        raise ValueError(f"{path.name} refers to {name!r}. Save that file beside it, and name it.")
    return path.parent / name


def _rows(path: Path, kind: str, names: str | list[str]) -> Iterator[Row]:
    for file in (_beside(path, x) for x in ([names] if isinstance(names, str) else names)):
        check_size(file, _MEGABYTES)
        try:
            options = {"dtype": str, "skip_blank_lines": False, "index_col": False}
            table = pd.read_csv(file, sep="\t", encoding_errors="replace", **options)
        except ValueError as error:
            raise ValueError(
                f"{file.name} is no table with tabs between its cells: {error}"
            ) from None
        table = table.rename(columns=str.strip).dropna(how="all").fillna("").map(str.strip)
        if missing := [x for x in _COLUMNS[kind] if x not in table]:
            raise ValueError(f"{file.name} has no column {missing[0]!r}, between tabs.")
        for line, cells in table.to_dict("index").items():
            yield Row(f"{file.name}, line {line + 2}", cells)
