"""All that a fit has learned, which needs neither the model nor its data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._process import seeded
from ..data import Trajectories
from ..model.bound import BoundModel
from ..model.columns import columns
from ..model.decentring import eta_of
from ..model.observations import unwrapped
from ..model.run import Source, Values
from ..model.supports import Support, is_positive
from .even import Even
from .gate import Gate
from .intervals import Scale
from .moves import moved_source
from .population import SUMMARY_DRAWS, Population, covariate_columns

Covariates = Mapping[str, Any] | Trajectories | None
Statistic = tuple[str, str]
"""A site's label, and what is said of it."""

_AT_REFERENCE = 4096
_SCALES: dict[str, Scale] = {
    "sd": "log",
    "sd_log": "log",
    "sd_unexplained": "log",
    "share": "logit",
    "correlation": "correlation",
}


def source_of(
    populations: Sequence[Population], data: Trajectories | None, gates: Sequence[Gate] = ()
) -> tuple[Values, Source]:
    """The shared values, and fresh draws for the subjects of ``data``, as a bound model takes."""
    return moved_source(populations, data, lambda i, x: (gates[i] if gates else Gate())(x.points))


@torch.no_grad()
def even_values(
    populations: Sequence[Population], bound: BoundModel, copies: int, kept: Sequence[str] = ()
) -> Values:
    """``(copies, N, ...)`` draws that are spread evenly, with the etas of these ``kept`` sites."""
    even, values, run = Even(copies * len(bound)), Values(), bound.plain
    for population in populations:
        inputs = population.encoding.of_values(bound.subjects.table, len(bound))
        inputs = inputs if inputs is None else inputs.repeat(copies, 1)
        values |= population.rsample(even.count, inputs, even=even).values
    for name in kept:
        like = run.value_of(run.nodes[name])[0, 0].to(unwrapped(run.nodes[name]["fn"]).mean)
        values[eta_of(name)] = even.normal(like.numel(), like).view(-1, *like.shape)
    return {name: x.unflatten(0, (copies, len(bound))) for name, x in values.items()}


@dataclass(frozen=True, eq=False)
class Learned:
    populations: list[Population]
    params: Values
    """The model's params and module weights."""
    table: Values
    """Joint draws, if there are sites that only the model can make."""
    roles: dict[str, str]
    """Each reported site is ``"population"``, ``"shared"`` or ``"derived"``."""
    plate: str
    supports: dict[str, Support] = field(default_factory=dict)
    """Of the params and of the sites that the model draws itself, where they are known."""
    start: float | None = None
    """When the study's clock starts, if that is one time for all its subjects."""
    broad: float = 0.0
    """The share of the noise's broad component, if the study had mistakes for it to take."""

    @property
    def owned(self) -> list[str]:
        return [name for population in self.populations for name in population.sites]

    def source(self, data: Trajectories | None) -> tuple[Values, Source]:
        """As `source_of`, with the shared sites of other guides too."""
        shared, source = source_of(self.populations, data)
        others = {k: x[0] for k, x in self.table.items() if self.roles[k] == "shared"}
        return others | shared, source

    def sample(
        self, n: int, covariates: Covariates, seed: int | None, even: bool = False
    ) -> Values:
        if isinstance(covariates, Mapping):
            known = [*covariate_columns(self.populations)]
            if unknown := [name for name in covariates if name not in known]:
                raise ValueError(
                    f"The population does not depend on {unknown}; its covariates are {known}. To "
                    "learn such a dependence, fit with AutoSNN(model, covariates=[...])."
                )
        inputs = [x.encoding.of_values(covariates, n) for x in self.populations]
        return self._draw(n, inputs, seed, even)

    def typical(self, covariates: Covariates, n: int = SUMMARY_DRAWS) -> Values:
        """The draws behind every summary and plot. Stand-ins replace covariates not given."""
        if covariates is not None:
            return self.sample(n, covariates, 0, even=True)
        rows = max(map(len, self.table.values()), default=1)  # each of which counts alike
        return self._draw(rows * -(-n // rows), [None] * len(self.populations), 0, even=True)

    def varying(self, draws: Values) -> Values:
        return {name: x for name, x in draws.items() if self.roles[name] != "shared"}

    def statistics(
        self, draws: Values, logs: set[str], median: Callable[[np.ndarray], float] = np.median
    ) -> dict[Statistic, float]:
        """What intervals are given for. Labels in ``logs`` are also described by their logs."""
        discrete = {x.name: x.free_shape[-1] for part in self.populations for x in part.discrete}
        kept = ((k, x["bounds"]) for k, x in self.supports.items() if x["kind"] == "classes")
        discrete |= {name: int(bounds[1]) + 1 for name, bounds in kept}
        effects = {k: x for part in self.populations for k, x in part.effects().items()}
        for part in (x for x in self.populations if x.encoding.linked):
            with seeded(0):  # a typical value is that at the reference covariates, as a THETA is
                inputs = part.encoding.of_values(part.encoding.reference, _AT_REFERENCE)
                typical = columns(part.sample(_AT_REFERENCE, inputs, Even(_AT_REFERENCE)))
            for label in (x for x in typical if (x, "sd_unexplained") in effects):
                effects[label, "median"] = median(typical[label])
        statistics, continuous = dict[Statistic, float](), dict[str, np.ndarray]()
        with np.errstate(all="ignore"):
            for name, values in draws.items():
                if self.roles[name] == "shared":
                    first = columns({name: values[:1]}, most=None)
                    statistics |= {(label, "value"): x[0] for label, x in first.items()}
                    continue
                for label, x in columns({name: values}).items():
                    if name in discrete:
                        counts = np.bincount(x.astype(int), minlength=discrete[name]) + 0.5
                        for kind, count in enumerate(counts):
                            statistics[f"{label}={kind}", "share"] = count / (len(x) + 1)
                    else:
                        statistics[label, "median"], statistics[label, "sd"] = median(x), x.std()
                        continuous[label] = np.log(np.abs(x)) if label in logs else x
                        if label in logs:
                            statistics[label, "sd_log"] = continuous[label].std()
                        statistics |= {key: x for key, x in effects.items() if key[0] == label}
            for (one, x), (other, y) in combinations(continuous.items(), 2):
                statistics[f"{one}, {other}", "correlation"] = np.corrcoef(x, y)[0, 1]
        return {key: effects.get(key, x) for key, x in statistics.items()}

    def scale_of(self, statistic: Statistic) -> Scale:
        """Where its interval is symmetric, which for a value or a median follows the support."""
        label, kind = statistic
        if kind in _SCALES:
            return _SCALES[kind]
        if kind.startswith("effect of "):
            return "linear"
        name = label if label in self.roles else label.rpartition("[")[0]
        known = {k: x.support for part in self.populations for k, x in part.sites.items()}
        support = (self.supports | known).get(name)
        if support is None:  # only its draws can tell
            varies = name in self.table and self.roles[name] != "shared"
            return "log" if varies and bool(self.table[name].min() > 0) else "linear"
        if support["kind"] == "simplex" or support.get("bounds") == [0.0, 1.0]:
            return "logit"
        return "log" if is_positive(support) else "linear"

    def _draw(self, n: int, inputs: list[Tensor | None], seed: int | None, even: bool) -> Values:
        draws, points = Values(), Even(n) if even else None
        with seeded(seed):
            for population, given in zip(self.populations, inputs, strict=True):
                draws |= population.sample(n, given, points)
            rows = torch.arange(n) if even else torch.randint(2**31, (n,))
        table = self.table
        if any(given is not None for given in inputs):  # the table is of the study's covariates
            table = {
                k: x for k, x in table.items() if k not in draws and self.roles[k] != "derived"
            }
        draws |= {name: values[rows % len(values)] for name, values in table.items()}
        shown = {name: value for name, value in self.params.items() if name in self.roles}
        draws |= {name: value.expand(n, *value.shape).clone() for name, value in shown.items()}
        return {name: draws[name] for name in self.roles if name in draws}


def positive_labels(*samples: Values) -> set[str]:
    tables = [columns(values) for values in samples]
    return {label for label in tables[0] if all(x[label].min() > 0 for x in tables)}
