"""The Pyro model of a PEtab problem, and its data. Each experiment, or each cell, is a subject."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions.transforms import ExpTransform

from ...compiler.expression import Expr, as_expr, load
from ...data import Trajectories, read_table
from ...model.observe import observe
from ..formulas import Formulas, expand, leaves, name_of, stacked
from ..priors import Prior
from ..sbml.document import read_document
from ..sbml.mathml import symbol
from ..sbml.network import Network, read_network, store_of
from . import priors
from .experiments import Experiments
from .tables import Row, Tables, as_number, read_tables

_SPREAD = 0.5
_NOISES = ("normal", "laplace", "log-normal", "log-laplace", "log10-normal", "log10-laplace")
_STEADY = " at steady state"


def _site(name: str) -> Expr:
    return load("site", name)


def read_problem(
    path: Path,
    vary: Sequence[str] | Mapping[str, dist.Distribution],
    stated: bool,
    tolerances: tuple[float, float | None],
) -> tuple["ProblemModel", Trajectories]:
    tables = read_tables(path)
    document = read_document(tables.model)
    network = read_network(document.getModel())
    shared, values, nominal = dict[str, Any](), dict[str, Expr](), dict(network.defaults)
    for name, row in tables.parameters.items():
        if (estimated := row["estimate"].lower()) not in ("0", "1", "0.0", "1.0", "true", "false"):
            raise row.refusal("estimate must be 0, 1, true or false.")
        if name in network.symbols and name not in network.factors:
            raise row.refusal(f"{name!r} is computed by a rule of the model, and cannot be set.")
        if estimated[0] in "1t":
            shared[name] = priors.stated(row) if stated else priors.around_nominal(row)
            nominal[name] = priors.around_nominal(row).median if name in vary else math.nan
        else:
            nominal[name] = row.number("nominalValue")
        values[tables.aliases.get(name, name)] = (
            _site(name) if name in shared else as_expr(nominal[name])
        )
    individual = dict[str, Any](vary) if isinstance(vary, Mapping) else {}
    for name in vary:
        if name not in tables.parameters and name not in network.factors:
            raise ValueError(
                f"vary names {name!r}, which is not among {[*tables.parameters]}, or in the model."
            )
        if name not in individual:
            if not (centre := nominal.get(name, 0)) > 0:
                raise ValueError(
                    f"{name!r} has no positive value. Give it a prior: vary={{{name!r}: ...}}."
                )
            individual[name] = Prior(math.log(centre), _SPREAD, 0.0)
        values[tables.aliases.get(name, name)] = _site(name)
    names = list(dict.fromkeys(row["experimentId"] for row in tables.measurements))
    resolve = _Names(tables, network, values)
    experiments = Experiments(tables, network, names, values, resolve, tolerances)
    channels, data = _measurements(tables, names, resolve, experiments, bool(individual))
    shared = {name: prior for name, prior in shared.items() if name not in individual}
    return ProblemModel(shared, individual, experiments, channels), data


class _Names:
    """Turns the ids in a table's formula into the network's stores."""

    def __init__(self, tables: Tables, network: Network, values: Mapping[str, Expr]) -> None:
        self.network = network
        changes = [x for course in tables.experiments.values() for x in course.values()]
        targets = {target for period in changes for target in period}
        self.meanings = {symbol(x): store_of(x) for x in targets} | {
            symbol(x): store_of(x) if x in targets else y for x, y in values.items()
        }
        self.meanings |= {
            symbol(x): y
            for x, y in network.symbols.items()
            if x not in values or x in targets or store_of(x) in network.rates
        }
        self.meanings |= {symbol(x): symbol(y) for x, y in tables.aliases.items() if x != y}
        self.observed = {
            x
            for row in tables.observables.values()
            for x in re.findall(r"\w+", " ".join(row.cells.values()))
        }

    def __call__(self, row: Row, formula: Expr, target: str = "") -> Expr:
        unread = target in self.network.symbols or target not in self.observed
        if target and target not in self.network.factors and unread:
            raise row.refusal(
                f"{target!r} is not in the model or an observable, or a rule computes it."
            )
        (resolved,) = expand([formula], self.meanings)
        for leaf in leaves([resolved], "symbol"):
            raise row.refusal(f"{name_of(leaf)!r} is in neither the model nor the parameter table.")
        return resolved


def _measurements(
    tables: Tables, names: list[str], resolve: _Names, experiments: Experiments, cells: bool
) -> tuple[dict[str, tuple[str, Expr, Expr]], Trajectories]:
    """A channel is an observable with one choice of parameters. Numbers in their place are data."""
    channels, records, seen = dict[str, tuple[str, Expr, Expr]](), [], dict[Any, list[Any]]()
    last = max({row.number("time") for row in tables.measurements} - {math.inf}, default=0)
    for row in tables.measurements:
        observable, time = tables.observables[row["observableId"]], row.number("time")
        start = experiments.starts[number := names.index(row["experimentId"])]
        if time < start:
            raise row.refusal(f"this is measured before its experiment starts, at {start:g}.")
        texts = _placeholders(observable, row, tables.version)
        numbers = {k: float(text) for k, text in texts.items() if as_number(text) is not None}
        label = " ".join([row["observableId"], *(x for k, x in texts.items() if k not in numbers)])
        if 0 < len(numbers) < len(texts):
            label += f" ({', '.join(numbers)})"
        subject = row["experimentId"] or "experiment"
        if cells and row["replicateId"]:
            subject += f", {row['replicateId']}"
        others = seen.setdefault((subject, label, time), [])
        if numbers not in others:
            others.append(numbers)
        if others[0] != numbers:
            label += f" #{others.index(numbers) + 1}"
        if time == math.inf:
            label += _STEADY
        if label not in channels:
            given = {
                symbol(k): load("varying", f"{k} of {label}") if k in numbers else row.formula(x)
                for k, x in texts.items()
            }
            level = observable.formula(observable["observableFormula"])
            if (itself := symbol(row["observableId"])) not in leaves([level]):
                given[itself] = level
            parts = expand([level, observable.formula(observable["noiseFormula"])], given)
            mean, scale = (experiments.output(resolve(observable, x)) for x in parts)
            channels[label] = _noise(observable), mean, scale
        least = 0 if "log" in channels[label][0] else -math.inf
        if not (value := row.number("measurement")) > least:
            raise row.refusal("a measurement must be a number, and above 0 on a logarithmic scale.")
        time = time if time < math.inf else max(last, start)
        record = {"ID": subject, "TIME": time, "DV": value, "DVID": label, "experiment": number}
        records.append(record | {f"{k} of {label}": x for k, x in numbers.items()})
    table = pd.DataFrame(records).sort_values("TIME", kind="stable")
    varying = {f"x{i}": name for i, name in enumerate(table.columns[5:])}
    for name in varying.values():  # every subject needs a value, though it may never be read
        stated = table[name].notna().groupby(table["ID"]).transform("any")
        table[name] = table[name].where(stated, 1)
    table = table.rename(columns={name: key for key, name in varying.items()})
    data = read_table(
        table, covariates=["experiment"], varying=[*varying], hold="next", dtype=torch.float64
    )
    return channels, data.replace(
        varying={varying[k]: x for k, x in data.varying.items()}, start=data.start
    )


def _placeholders(observable: Row, row: Row, version: int) -> dict[str, str]:
    values: dict[str, str] = {}
    for kind in ("observable", "noise"):
        texts = [x.strip() for x in row[f"{kind}Parameters"].split(";") if x.strip()]
        names = [x.strip() for x in observable[f"{kind}Placeholders"].split(";") if x.strip()]
        if version == 1:
            formulas = f"{observable['observableFormula']} {observable['noiseFormula']}"
            pattern = rf"\b{kind}Parameter(\d{{1,3}})_{re.escape(row['observableId'])}\b"
            count = max(map(int, re.findall(pattern, formulas)), default=0)
            names = [f"{kind}Parameter{i + 1}_{row['observableId']}" for i in range(count)]
        if len(texts) != len(names):
            raise row.refusal(
                f"{kind}Parameters has {len(texts)} value(s), for the placeholders {names}."
            )
        values |= zip(names, texts, strict=True)
    return values


def _noise(observable: Row) -> str:
    scale, family = observable["observableTransformation"], observable["noiseDistribution"]
    if (kind := f"{scale}-".removeprefix("lin").lstrip("-") + (family or "normal")) not in _NOISES:
        raise observable.refusal(f"the noise {kind!r} is not one of {list(_NOISES)}.")
    return kind


class ProblemModel:
    """A Pyro model of `Trajectories`. Get one from `read_petab`."""

    as_written = True
    """Its likelihood is the problem's, so its noise gets no broad component."""

    def __init__(
        self,
        shared: Mapping[str, Any],
        individual: Mapping[str, Any],
        experiments: Experiments,
        channels: Mapping[str, tuple[str, Expr, Expr]],
    ) -> None:
        self._shared, self._own, self._experiments = shared, individual, experiments
        self._noises = {name: kind for name, (kind, _, _) in channels.items()}
        self._outputs = Formulas(x for _, *parts in channels.values() for x in parts)

    def __call__(self, data: Trajectories) -> None:
        like = data.times if data.values is None else data.values

        def sample(priors: Mapping[str, Any]) -> dict[Expr, Tensor]:
            made: dict[str, Any] = {
                k: x.like(like) if isinstance(x, Prior) else x for k, x in priors.items()
            }
            return {_site(name): pyro.sample(name, x).double() for name, x in made.items()}

        values = sample(self._shared)
        with pyro.plate("subjects", len(data)):
            moments = self._moments(data, values | sample(self._own))
            for kind in dict.fromkeys(self._noises[name] for name in moments):
                names = [name for name in moments if self._noises[name] == kind]
                level, scale = (
                    stacked(x).to(like) for x in zip(*map(moments.get, names), strict=True)
                )
                observe(
                    f"{kind} measurements", _distribution(kind, level, scale), data, channel=names
                )

    def _moments(self, data: Trajectories, values: dict[Expr, Tensor]) -> dict[str, list[Tensor]]:
        """Each channel's level and scale, which are 1 where it is not measured."""
        if "experiment" not in data.covariates or not {*data.channels} <= {*self._noises}:
            raise ValueError("Make a design from the problem's data, with data.replace(...).")
        times = data.times.double().expand(data.mask.shape[:2])
        grid = torch.cat([times, torch.full_like(times[:, :1], math.inf)], -1)
        read = leaves(self._outputs.outputs, "varying")
        varying = {x: data.varying[name_of(x)].at(grid.clamp(max=1e300)) for x in read}
        late = [i for i, name in enumerate(data.channels) if name.endswith(_STEADY)]
        steady = (data.mask[..., late] | (data.values is None)).flatten(1).any(1)
        which = data.covariates["experiment"].long()
        outputs = self._experiments.run(which, grid, values, self._outputs, varying, steady)
        moments = {}
        for index, name in enumerate(data.channels or self._noises):
            place = 2 * list(self._noises).index(name)
            used = data.mask[..., index if data.channels else 0] | (data.values is None)
            span = slice(-1, None) if name.endswith(_STEADY) else slice(-1)
            moments[name] = [x[..., span].where(used, 1.0) for x in outputs[place : place + 2]]
        return moments


def _distribution(kind: str, level: Tensor, scale: Tensor) -> torch.distributions.Distribution:
    family = dist.Normal if kind.endswith("normal") else dist.Laplace
    if not kind.startswith("log"):
        return family(level, scale, validate_args=False)
    level, scale = level.clamp(min=1e-300).log(), scale * (math.log(10) if "10" in kind else 1)
    if family is dist.Normal:
        return dist.LogNormal(level, scale, validate_args=False)
    return dist.TransformedDistribution(
        family(level, scale, validate_args=False), [ExpTransform()], validate_args=False
    )
