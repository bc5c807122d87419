"""How an SDE's measurements follow from its states, found by standing in for its solver."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import LogNormal, Normal

from ...data.trajectories import at_columns
from ...dynamics.sde.scheme import SDE, standing_in
from ...model.bound import BoundModel, Own
from ...model.run import Run, Values
from ...model.study import join
from ..applicability import OutOfReach


@dataclass(frozen=True, eq=False)
class Sensor:
    """A model at one value of every site, for each of ``B`` subjects."""

    bound: BoundModel
    shared: Values
    own: Own

    @staticmethod
    def of(bound: BoundModel, shared: Values, own: Values, count: int) -> "Sensor":
        """From ``(count, N, ...)`` values, with the subjects stacked so many times."""
        stack = bound.on(torch.arange(len(bound)).repeat(count)) if count > 1 else bound
        return Sensor(stack, shared, {name: x.flatten(0, 1) for name, x in own.items()})

    @cached_property
    def posed(self) -> tuple[SDE, Run]:
        """The SDE, and the run in which all its states are 0."""
        equations: list[SDE] = []

        def zeros(pose: Callable[[], SDE]) -> Tensor:
            equations.append(pose())
            problem = equations[-1].problem
            shape = len(self.bound), problem.times.shape[-1], problem.size
            return torch.zeros(shape, dtype=torch.float64, device=problem.device)

        with standing_in(zeros):
            run = self.bound.run(self.shared, self.own)
        if len(equations) != 1 or equations[0].problem.batch not in ((), (1,), (len(self.bound),)):
            raise OutOfReach("a filter needs one call of solve_sde, with one path for each subject")
        return equations[0].over(len(self.bound)), run

    def run(self, states: Tensor, column: int | None = None) -> Run:
        """At ``(B, T, S)`` states; or at ``(B, M, S)`` states that all belong to one time."""
        bound = self.bound
        if column is not None:
            assert bound.subjects.table is not None
            table = at_columns(bound.subjects.table, column, states.shape[1])
            bound = replace(bound, subjects=bound.subjects.with_table(table))
        with standing_in(lambda _: states):
            return bound.run(self.shared, self.own)

    def read(self, states: Tensor, column: int | None = None) -> tuple[Tensor, Tensor]:
        """The gaps of the predictions from the values, and the noise's scales."""
        return gaps_of(self.run(states, column))

    @cached_property
    def linear(self) -> tuple[Tensor, Tensor, Tensor]:
        """The ``(B, T, D)`` gaps and scales at 0, and the ``(B, T, S, D)`` slopes of the gaps."""
        sde, (gap, scale) = self.posed[0], gaps_of(self.posed[1])
        units = torch.eye(sde.problem.size).to(gap)[:, None, None].expand(-1, *gap.shape[:2], -1)
        return gap, scale, torch.stack([self.read(unit)[0] - gap for unit in units], 2)

    def is_linear(self, states: Tensor) -> bool:
        """Whether `linear` holds at these states. Raises if a value needs another time's state."""
        run, seen = self.posed[1], self._seen(states)
        (gap, scale), (zero, noise, slopes) = self.read(states), self.linear
        line = zero + (states[:, :, None] @ slopes)[:, :, 0]
        if is_gaussian(run) and _same(gap, line, seen) and _same(scale, noise, seen):
            return True
        self.check_own_times(states)
        return False

    def check_own_times(self, states: Tensor) -> None:
        seen, (gap, scale) = self._seen(states), self.read(states)
        reason = "a filter needs each value to follow from the state at its own time in data.times"
        for column in {0, states.shape[1] // 2, states.shape[1] - 1}:
            try:
                alone = self.read(states[:, [column] * 2], column)
            except Exception as error:  # whatever a model raises on other times than its own
                raise OutOfReach(reason) from error
            pairs = zip((gap, scale), alone, strict=True)
            if not all(_same(a[:, column], b[:, -1], seen[:, column]) for a, b in pairs):
                raise OutOfReach(reason)

    def _seen(self, states: Tensor) -> Tensor:
        sites = self.posed[1].sites
        if any(site.measured.shape[1] != states.shape[1] for site in sites):
            raise OutOfReach("a filter needs solve_sde's times to be those of the measurements")
        return join([site.measured for site in sites], False)


def _same(first: Tensor, second: Tensor, where: Tensor) -> bool:
    slack = 1e-6 * float(first[where & first.isfinite()].abs().sum() / where.sum().clamp(1))
    return bool((first.isclose(second, 1e-5, slack, equal_nan=True) | ~where).all())


def gaps_of(run: Run) -> tuple[Tensor, Tensor]:
    gap, scale = zip(*(site.gaps() for site in run.sites), strict=True)
    return join(gap)[0].double(), join(scale)[0].double()


def is_gaussian(run: Run) -> bool:
    return all(isinstance(site.base, Normal | LogNormal | Delta) for site in run.sites)
