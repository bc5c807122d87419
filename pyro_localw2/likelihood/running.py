"""The torch route: each subject's log density, by running the model."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from numpy import ndarray as Array

from .._process import default_device
from ..model.bound import BoundModel
from ..model.run import Recorder, Run, Values
from ..model.study import join
from .filters.filtering import Filter, Filtered
from .layout import Layout
from .shared import Shared
from .terms import Broad, Columns, other_terms, value_terms, wrong_stop

Reading = dict[str, Array]
"""The ``(R, K)`` ``density`` and any cost of a wrong ``stop``; perhaps the fields of `Columns`."""


class _Across(Recorder):
    """Gives the shared sites a value for each copy."""

    def _given(self, msg: Any) -> torch.Tensor:
        value, prior = self.shared[msg["name"]], msg["fn"]
        lead = self.outer[: len(self.outer) - len(prior.batch_shape)]
        return value.reshape(-1, *lead[1:], *prior.shape())


@dataclass(frozen=True, eq=False)
class Runner:
    """``subjects`` is how many the study counts for. ``ranks`` share the nodes."""

    bound: BoundModel
    layout: Layout
    shared: Shared
    fixed: Values
    subjects: float
    device: torch.device
    ranks: int = 1
    filter: Filter | None = None
    _last: dict[bytes, BoundModel] = field(default_factory=dict)
    _batches: list[bool] = field(default_factory=list)

    def read(
        self, units: Array, points: Array, shared: Array, broad: Broad, described: bool = False
    ) -> Reading:
        """At ``(R, K, d)`` points of ``(R,)`` units."""
        rows, combinations = np.divmod(units, len(self.layout.labels))
        if self.bound.divisible or np.array_equal(rows, np.arange(len(self.bound))):
            return self._read(self._on(rows), combinations[None], points, shared, broad, described)
        # The model takes only its whole study, so the rows are laid out in copies of that.
        order, count = np.argsort(rows, kind="stable"), points.shape[1]
        copy = np.empty_like(rows)
        copy[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
        table = np.zeros((len(self.bound), copy.max() + 1, *points.shape[1:]))
        classes = np.zeros(table.shape[:3], np.int64)
        table[rows, copy], classes[rows, copy] = points, combinations[:, None]
        table = table.reshape(len(table), table.shape[1] * count, points.shape[2])
        given = classes.reshape(len(table), -1).T, table, shared, broad, described
        reading = self._read(self.bound, *given)
        return {
            k: x.reshape(len(x), -1, count, *x.shape[2:])[rows, copy] for k, x in reading.items()
        }

    def gradient(
        self, units: Array, points: Array, shared: Array, broad: Broad, weights: Array
    ) -> Array:
        """The gradient in the shared values of the density's weighted sum, by autograd."""
        rows, combinations = np.divmod(units, len(self.layout.labels))
        leaves, gradients, bound = self.shared.leaves, [], self._on(rows)
        left = [torch.from_numpy(weights.T.flatten()).to(self.device)]

        @torch.enable_grad()
        def read(run: Run) -> Values:
            mistakes = torch.tensor(broad) if broad.share else None
            density = self._of_run(mistakes, False, run)["density"].flatten()
            own, left[0] = left[0][: len(density)], left[0][len(density) :]
            total = (own * density)[own > 0].sum() + 0 * leaves[0].sum()
            gradients.append(self.shared.gradient(total))
            return {}

        with self.shared.at(shared, gradient=True) as values, default_device(self.device):
            by_node = torch.from_numpy(points).transpose(0, 1)
            own, _ = self.layout.values(by_node, combinations[None])
            bound = replace(bound, model=torch.enable_grad()(partial(bound.model)))
            bound.map(read, self.fixed | values, own, points.shape[1])
        return np.sum(gradients, 0)

    def across(self, shared: Array) -> Reading:
        """`read` of all subjects at ``(K, p)`` shared values, for a model with no other sites."""
        if self.batches(shared[0]):
            return self._together(shared)
        units = np.arange(len(self.bound))
        each = [self.read(units, np.zeros((len(units), 1, 0)), x, Broad(), True) for x in shared]
        return {name: np.stack([x[name][:, 0] for x in each]) for name in each[0]}

    def batches(self, shared: Array) -> bool:
        """Whether shared values with one more axis give the same results, as is tried once."""
        if not self._batches:
            sites = np.arange(len(shared)) < self.shared.sites
            tried, self._batches[:] = shared + np.linspace(-0.1, 0.1, 7)[:, None] * sites, [False]
            with suppress(Exception):  # whatever a model raises on an extra axis, it runs without
                both = self._together(tried)["density"], self.across(tried)["density"]
                self._batches[0] = np.allclose(*both, 1e-3)
        return self._batches[0]

    @torch.no_grad()
    def _together(self, shared: Array) -> Reading:
        bound, given, left = self.bound, Values(), torch.from_numpy(shared)
        for each in self.shared.populations:
            if each.shared is not None:
                own, left = left.to(each.shared).tensor_split([len(each.shared)], 1)
                given |= each.coordinates[1].constrain(each.coordinates[1].free(own))
        outer = (len(shared),) + (1,) * bound.depth
        recorder = _Across(bound.plate, self.fixed | given, None, outer)
        with self.shared.at(shared[0]), default_device(self.device):
            nodes = recorder.record(bound.model, bound.subjects.args, bound.kwargs)
            run = Run(nodes, outer, bound.plate, recorder.solutions, bound.plain.ending)
            return {k: x.cpu().double().numpy() for k, x in self._of_run(None, True, run).items()}

    def _on(self, rows: Array) -> BoundModel:
        if np.array_equal(rows, np.arange(len(self.bound))):
            return self.bound
        if (key := rows.tobytes()) not in self._last:
            self._last.clear()
            self._last[key] = self.bound.on(torch.from_numpy(rows))
        return self._last[key]

    def _read(
        self,
        bound: BoundModel,
        combinations: Array,
        points: Array,
        shared: Array,
        broad: Broad,
        described: bool,
    ) -> Reading:
        count = points.shape[1]
        with self.shared.at(shared) as values, default_device(self.device):
            own, volume = self.layout.values(torch.from_numpy(points).transpose(0, 1), combinations)
            solve = partial(self._solve, bound, broad, described, self.fixed | values)
            reading = solve(own, count) if count < self.ranks else self._by_ranks(solve, own, count)
        reading["density"] = reading["density"] + torch.as_tensor(volume).to(reading["density"])
        reading["density"] = reading["density"].nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return {name: x.transpose(0, 1).cpu().double().numpy() for name, x in reading.items()}

    def _by_ranks(self, solve: Any, own: Values, count: int) -> Values:
        """All get the whole result."""
        if self.ranks == 1:
            return solve(own, count)
        mine = torch.arange(count).tensor_split(self.ranks)[torch.distributed.get_rank()]
        reading = solve({name: x[mine] for name, x in own.items()}, len(mine))
        each: list[Values] = [{}] * self.ranks
        torch.distributed.all_gather_object(each, {name: x.cpu() for name, x in reading.items()})
        return {name: torch.cat([part[name] for part in each]) for name in reading}

    @pyro.validation_enabled(False)
    @torch.no_grad()
    def _solve(
        self,
        bound: BoundModel,
        broad: Broad,
        described: bool,
        shared: Values,
        own: Values,
        count: int,
    ) -> Values:
        read = partial(self._of_run, torch.tensor(broad) if broad.share else None, described)
        if self.filter is None:
            return bound.map(read, shared, own, count)
        each = []
        for sensor in self.filter.sensors(bound, shared, own, count):
            reading = read(sensor.posed[1], self.filter.run(sensor))
            each.append({name: x[0].unflatten(0, (-1, len(bound))) for name, x in reading.items()})
        return {name: torch.cat([part[name] for part in each]) for name in each[0]}

    def _of_run(
        self,
        broad: torch.Tensor | None,
        described: bool,
        run: Run,
        filtered: Filtered | None = None,
    ) -> Values:
        given: list[Any] = [None] * len(run.sites)
        if filtered is not None:
            widths = [site.measured.shape[2] for site in run.sites]
            given = [*zip(*(x[None].split(widths, 3) for x in filtered.innovations), strict=True)]
        pairs = zip(run.sites, given, strict=True)
        each = [value_terms(run, site, broad, described, x) for site, x in pairs]
        parts = [terms.sum((2, 3), dtype=torch.float64) for terms, _ in each]
        others = other_terms(run, self.layout.drawn, self.subjects)
        density = sum([*parts, *(site.log_stop() for site in run.sites), *others], torch.zeros(()))
        reading = {"density": torch.where(run.failed(), -torch.inf, density)}
        if stops := [x for x in map(wrong_stop, run.sites) if x is not None]:
            reading["stop"] = torch.stack(stops).sum(0)
        if described:
            columns = [x[0] for _, x in each] + [axis for _, x in each for axis in x[1:]]
            if filtered is not None and filtered.each.gap.shape[2] > 1:
                columns = _by_jumps(run, columns, filtered)
            shape = reading["density"].shape
            for name, own in zip(Columns._fields, zip(*columns, strict=True), strict=True):
                reading[name] = join([x.expand(*shape, -1, -1) for x in own])
        return reading


def _by_jumps(run: Run, columns: list[Columns], filtered: Filtered) -> list[Columns]:
    """Each number of jumps in an interval has its own information."""
    measured = join([site.measured for site in run.sites], False)[:, :, None]
    gap, scale, weight = (x.nan_to_num(0, 0, 0) for x in filtered.each)
    own = (x.flatten(2)[None] for x in (gap, scale, weight * measured, 0 * weight))
    return [*(x._replace(weight=0 * x.weight) for x in columns), Columns(*own)]
