"""The rows of a table of estimates, as functions of what the likelihood is maximised over."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyro
from numpy import ndarray as Array

from ..._process import default_device, seeded
from ...data import Trajectories
from ...likelihood.joint import Joint
from ...likelihood.parameters import Parameters
from ...model.columns import columns
from ...model.run import Values
from ...population.intervals import SCALES, Scale
from ...population.learned import Learned, Statistic, positive_labels
from ...population.population import SUMMARY_DRAWS, Population
from ..derived import TABLE_ROWS, tabulate
from .hyperparameters import Hyperparameters

DRAWS = 4096


def populations_at(at: Parameters) -> list[Population]:
    """Copies that draw from these weights, at the shared values that they now have."""
    populations = deepcopy(at.joint.populations)
    at.install(populations)
    return populations


def smooth_median(draws: Array) -> float:
    """The median of few draws jumps as they change places, which a difference would pick up."""
    first, last = len(draws) * 9 // 20, len(draws) - len(draws) * 9 // 20
    return float(np.partition(draws, (first, last - 1))[first:last].mean())


@dataclass(frozen=True, eq=False)
class Rows:
    """Each is given on the scale on which its interval is symmetric.

    Attributes:
        study: The subjects whose covariates a conditional population is taken at.
        draws, values: Those of ``learned`` itself.
        keys: The rows that are given.
    """

    learned: Learned
    study: Trajectories | None
    draws: Values
    logs: set[str]
    values: dict[Statistic, float]
    keys: list[Statistic]
    hyper: Hyperparameters

    @staticmethod
    def of(learned: Learned, joint: Joint, hyper: Hyperparameters) -> "Rows":
        conditional = any(x.encoding.width for x in learned.populations)
        study = joint.bound.subjects.table if conditional else None
        logs = positive_labels(draws := learned.typical(study))
        values = learned.statistics(draws, logs)
        return Rows(learned, study, draws, logs, values, [*values], hyper)

    def only(self, keys: Iterable[Statistic]) -> "Rows":
        return replace(self, keys=[*keys])

    @cached_property
    def scales(self) -> list[Scale]:
        return [self.learned.scale_of(key) for key in self.keys]

    @np.errstate(all="ignore")
    def on_scale(self, values: Iterable[Any], back: bool = False) -> Array:
        return np.array([SCALES[s][back](x) for s, x in zip(self.scales, values, strict=True)])

    def of_draws(
        self, draws: Values, of: Learned, median: Callable[[Array], float] = smooth_median
    ) -> Array:
        statistics = of.statistics(draws, self.logs, median)
        return self.on_scale(statistics[key] for key in self.keys)

    def __call__(self, at: Parameters, count: int = DRAWS) -> Array:
        """From so many even draws, which serve for differences."""
        if all(kind == "value" for _, kind in self.keys):
            values = columns({name: x[None] for name, x in self.shared_at(at).items()}, most=None)
            return self.on_scale(values[label][0] for label, _ in self.keys)
        moved = self.learned_at(at, count, self._scratch if at.family.form else None)
        return self.of_draws(moved.typical(self.study, count), moved)

    def exactly(self, at: Parameters) -> Array:
        """As a fit would report them."""
        moved = self.learned_at(at)
        return self.of_draws(moved.typical(self.study, SUMMARY_DRAWS), moved, np.median)

    def shared_at(self, at: Parameters) -> Values:
        with at.joint.shared.at(self._shared(at)) as values:
            return values | self._params()

    def learned_at(
        self, at: Parameters, count: int = TABLE_ROWS, into: list[Population] | None = None
    ) -> Learned:
        """With ``count`` rows in its table. Its populations are new, or written ``into`` these."""
        joint, table, device = at.joint, self.learned.table, at.joint.runner.device
        with joint.shared.at(self._shared(at)) as values, default_device(device), seeded(0):
            at.install(populations := into or deepcopy(joint.populations))
            for copy, original in zip(populations, joint.populations, strict=True):
                if copy.shared is not None and original.shared is not None:
                    copy.shared.data.copy_(original.shared.data)
            if table:
                table = tabulate(joint.bound, values, populations, self.learned.roles, count)
            params = self._params()
        return replace(self.learned, populations=populations, params=params, table=table)

    @cached_property
    def _scratch(self) -> list[Population]:
        return deepcopy(self.learned.populations)

    def _shared(self, at: Parameters) -> Array:
        return self.hyper.given(populations_at(at), at.shared) if self.hyper.top else at.shared

    def _params(self) -> Values:
        return {name: pyro.get_param_store()[name].detach().clone() for name in self.learned.params}
