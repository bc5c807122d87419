"""The one evaluation: ``log p(data | point, classes, shared)``, and its gradient in ``shared``."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import ndarray as Array
from pyro import poutine
from torch.distributions import LogNormal, Normal

from .._process import default_device, seeded
from ..compiler.operations import Untraceable
from ..model.bound import BoundModel, Own
from ..model.run import Values
from ..model.study import join
from ..population.learned import source_of
from ..population.population import Population
from .filters.filtering import Filter
from .layout import Layout
from .running import Reading, Runner
from .shared import Shared
from .terms import Broad, factors, subject_weights

if TYPE_CHECKING:
    from .kernel import Kernel

IMPOSSIBLE = -1e12
"""Stands for a log density of minus infinity, wherever arithmetic is done with it."""
_STEP = 2e-3
"""Of a difference in a shared value, in its prior's SDs: well above single precision's rounding."""


@dataclass(frozen=True, eq=False)
class Joint:
    """It runs as native code where the model can be recorded, and else by running the model.

    Attributes:
        route: Which of those, and why.
        covariates: For each population, its ``(N, ...)`` inputs.
        measured: ``(N, T, D)``, the values that there are.
        weights: ``(N,)``, how often each subject counts: never, if nothing is known of it.
        moving: Which shared values are known to be moves, and whether any is ``stretching``.
        broad: The noise's broad component, which has no share unless there are mistakes.
        knowledge: Whatever is known beside the data, which gives each point its `Pull`.
    """

    runner: Runner
    kernels: "list[Kernel]"
    route: str
    covariates: list[Array]
    measured: Array
    weights: Array
    moving: Array
    stretching: bool = False
    broad: Broad = field(default_factory=Broad)
    knowledge: Any = None

    @staticmethod
    def of(
        bound: BoundModel,
        populations: list[Population],
        fixed: Values | None = None,
        ranks: int = 1,
    ) -> "Joint":
        """``fixed`` are the values of shared sites that the populations do not hold."""
        run, layout = bound.plain, Layout(bound, populations, fixed or {})
        if len(bound) != run.subjects:
            run = bound.run((fixed or {}) | source_of(populations, bound.subjects.table)[0], None)
        measured = join([site.measured for site in run.sites], False).cpu().numpy()
        weights = subject_weights(run).cpu().numpy() * (measured.any((1, 2)) | bool(factors(run)))
        inputs = [x.encoding.of_values(bound.subjects.table, len(bound)) for x in populations]
        empty = np.zeros((len(bound), 0))
        covariates = [empty if x is None else x.cpu().double().numpy() for x in inputs]
        shared, device = Shared(populations, run.nodes), torch.get_default_device()
        runner = Runner(bound, layout, shared, fixed or {}, float(weights.sum()), device, ranks)
        return Joint(
            runner, *_route(runner), covariates, measured, weights, np.zeros(len(shared), bool)
        )

    @property
    def bound(self) -> BoundModel:
        return self.runner.bound

    @property
    def layout(self) -> Layout:
        return self.runner.layout

    @property
    def shared(self) -> Shared:
        return self.runner.shared

    @property
    def populations(self) -> list[Population]:
        return self.layout.populations

    @property
    def classes(self) -> int:
        return len(self.layout.labels)

    @property
    def irregular(self) -> bool:
        """Whether the density has terms whose information `Columns` cannot tell."""
        return bool(len(self.layout.others) or factors(self.bound.plain))

    @property
    def independent(self) -> float:
        """How many draws the study is of: its subjects, or its values if those have no sites."""
        alike = not self.layout.size and self.classes == 1
        return float(
            self.weights @ self.measured.sum((1, 2)).clip(1) if alike else self.weights.sum()
        )

    @property
    def cost(self) -> int:
        """Of one point, in values or in steps of a filter."""
        return max(self.bound.size, self.runner.filter.work if self.runner.filter else 0)

    def __len__(self) -> int:
        return len(self.measured)

    def units(self, subjects: Array) -> Array:
        return (subjects[:, None] * self.classes + np.arange(self.classes)).ravel()

    def planned(self, points: Array | None = None, shared: Array | None = None) -> "Joint":
        """With a filter, if the dynamics are random: for ``(N, d)`` points, or the population."""
        if not self.bound.plain.stochastic:
            return self
        own: Own = source_of(self.populations, self.bound.subjects.table)[1]
        at = self.shared.at(self.shared.read() if shared is None else shared)
        device = default_device(self.runner.device)
        with at as values, device, seeded(0), poutine.block(), torch.no_grad():
            if points is not None:
                own = self.layout.values(torch.from_numpy(points)[None], np.zeros((1, 1), int))[0]
            plan = Filter.of(self.bound, self.runner.fixed | values, own)
        return replace(self, runner=replace(self.runner, filter=plan))

    def read(self, units: Array, points: Array, shared: Array, described: bool = False) -> Reading:
        """At ``(R, K, d)`` points of ``(R,)`` units; with the `Columns` if ``described``."""
        if not self.kernels:
            return self.runner.read(units, points, shared, self.broad, described)
        return self._natively("read", units, points, shared, self.broad, described)

    def density(self, units: Array, points: Array, shared: Array) -> Array:
        reading = self.read(units, points, shared)
        return reading["density"] + reading.get("stop", 0.0)

    @np.errstate(invalid="ignore")
    def scored(
        self, units: Array, points: Array, shared: Array, used: Array
    ) -> tuple[Array, Array]:
        """The density, and its ``(R, K, len(used))`` gradient in those shared values.

        Native code has it exactly. Running the model, it is a central difference. It is 0 wherever
        it is not a number, as at a point that cannot be solved.
        """
        if self.kernels and len(used):
            reading = self._natively(
                "scored", units, points, shared, self.broad, tuple(used.tolist())
            )
            density, gradient = reading["density"], reading["gradient"]
        else:
            density = self.density(units, points, shared)
            gradient = np.empty((*density.shape, len(used)))
            for column, step in enumerate(_STEP * np.eye(len(shared))[used]):
                up, down = (self.read(units, points, shared + x)["density"] for x in (step, -step))
                gradient[..., column] = (up - down) / (2 * _STEP)
        return density, np.where(abs(gradient) < 1e100, gradient, 0.0)

    @np.errstate(all="ignore")
    def features(self, units: Array, points: Array, shared: Array) -> Array:
        """``(R, K, ...)`` quantities through which alone the density depends on its arguments."""
        if len(self.kernels) == 1:
            return self.kernels[0].steady(units, points, shared)
        reading = self.read(units, points, shared, described=True)
        counted = reading["weight"] > 0
        parts = [np.where(counted, x, 0.0) for x in (reading["gap"], np.log(reading["scale"]))]
        parts += [reading["density"]] * (self.irregular or not self.located)
        return np.concatenate([x.reshape(*points.shape[:2], -1) for x in parts], 2)

    @property
    def located(self) -> bool:
        """Whether each measurement's distribution is settled by its location and scale."""
        return all(
            isinstance(x.base, Normal | LogNormal) and x.until is None
            for x in self.bound.plain.sites
        )

    def _natively(self, method: str, units: Array, points: Array, *given: object) -> Reading:
        if len(self.kernels) == 1:
            return getattr(self.kernels[0], method)(units, points, *given)
        (subjects, combinations), reading = np.divmod(units, self.classes), Reading()
        for combination in np.unique(combinations):
            own = combinations == combination
            part = getattr(self.kernels[combination], method)(subjects[own], points[own], *given)
            for name, x in part.items():
                reading.setdefault(name, np.empty((len(units), *x.shape[1:])))[own] = x
        return reading


def _route(runner: Runner) -> "tuple[list[Kernel], str]":
    run = runner.bound.plain
    if run.stochastic:
        return [], "torch, since the dynamics are filtered"
    if runner.device.type != "cpu" or not run.sites[0].measured.is_cpu:
        return [], "torch, since the model is not on the CPU"
    from .kernel import compile_kernels  # imports numba

    try:
        return compile_kernels(runner), "native code"
    except Untraceable as reason:
        return [], f"torch, since the model cannot be recorded: {reason}"
