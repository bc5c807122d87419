"""The area under a prediction, and its extremes, in a window of time.

A window begins just after any dose at its start, and ends just before any dose at its end. It is
cut at the doses inside it, and each piece is integrated by Boole's rule on panels that are split
until they resolve the curve.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from math import inf
from typing import NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from .._process import ONE_AT_A_TIME, aside
from ..data import Trajectories
from ..data.clocks import breaks_of, last_record
from ..model.params import holding_params, scoped_params
from ..model.run import Values
from .running import Fitted
from .times import at_times

_NODES = torch.linspace(0, 1, 5, dtype=torch.float64, device="cpu")
_BOOLE = _NODES.new_tensor([7, 32, 12, 32, 7]) / 90
_QUARTIC = torch.linalg.solve(
    _NODES[:, None].pow(torch.arange(5)).T,
    (torch.arange(17).to(_NODES) / 16)[:, None].pow(torch.arange(5)).T,
)
_AREA, _EXTREME = 2e-5, 1e-3
"""The fourth difference that a panel may have, relative to the area and to an extreme."""
_PANELS, _MOST_PANELS, _ROUNDS = 12, 1024, 8
_AT_ONCE = 2**19


class Exposure(NamedTuple):
    auc: Tensor
    peak: Tensor
    trough: Tensor


def joined(parts: list[Exposure]) -> Exposure:
    """Of several windows, not all of which a subject need have."""
    auc, peak, trough = map(torch.stack, zip(*parts, strict=True))
    area = auc.nansum(0).masked_fill(auc.isnan().all(0), torch.nan)
    return Exposure(area, reduce(torch.fmax, peak), reduce(torch.fmin, trough))


class OnlyAtItsTimes(Exception):
    """The model does not give the same curve at other times."""


@dataclass(frozen=True, eq=False)
class Curves:
    """Simulated subjects, who follow ``rows`` of a design and can be solved again at any times."""

    fitted: Fitted
    rows: Tensor
    own: Values

    def exposure(
        self, design: Trajectories, column: int, start: Tensor, end: Tensor, known: Tensor
    ) -> Exposure:
        """Between ``(N,)`` times. ``known`` are ``(n, T)`` predictions to reproduce, or NaN."""
        if end.isinf().any():
            return self._to_the_end(design, column, start, known)
        blur = torch.finfo(design.times.dtype).eps * torch.maximum(start.abs(), end.abs())
        if ((end > start) & (blur > 0.01 * (end - start))).any():
            raise ValueError(
                f"Times in {design.times.dtype} are too coarse for so short a window at "
                f"{float(end.max()):g}. Give the design float64 times, or count from a nearer zero."
            )
        with _resumed(self.fitted):
            try:
                return self._exposure(design, column, start, end, known, shared=False)
            except OnlyAtItsTimes:  # it may be written for times that all subjects share
                if design.times.dim() > 1 or start.std(correction=0) or end.std(correction=0):
                    raise
                return self._exposure(design, column, start, end, known, shared=True)

    def _to_the_end(
        self, design: Trajectories, column: int, start: Tensor, known: Tensor
    ) -> Exposure:
        """Past the last dose, and then in ever longer windows until they add nothing."""
        last = max(float(start.max()), float(last_record(design).max()))
        length, parts = (last - float(design.start.min())) or 1.0, list[Exposure]()
        for turn in range(_ROUNDS + 2):
            end = torch.full_like(start, last + length * 4**turn)
            parts.append(self.exposure(design, column, start, end, known))
            start, whole = end, joined(parts)
            if turn and not (parts[-1].auc.abs() > 5 * _AREA * whole.auc.abs()).any():
                return whole._replace(auc=torch.stack([x.auc for x in parts]).sum(0))
        raise ValueError(
            f"The curve has not vanished by time {float(end[0]):.3g}, so its window cannot be "
            "infinite. Give an end, or leave it out for the design's last time."
        )

    def _exposure(
        self,
        design: Trajectories,
        column: int,
        start: Tensor,
        end: Tensor,
        known: Tensor,
        shared: bool,
    ) -> Exposure:
        edges, parts = _edges(design, start, end, shared), []
        size = max(2, _AT_ONCE // (5 * max(edges.shape[1], _PANELS) + known.shape[1]))
        for some in torch.arange(len(self.rows)).tensor_split(-(-len(self.rows) // size)):
            curve = self._curve(design, column, some, known[some])
            their_edges = edges if shared else edges[self.rows[some]]
            parts.append(integrate(curve, their_edges, torch.finfo(design.times.dtype).eps))
        return Exposure(*map(torch.cat, zip(*parts, strict=True)))

    def _curve(
        self, design: Trajectories, column: int, some: Tensor, known: Tensor
    ) -> Callable[[Tensor], Tensor]:
        bound, rows = self.fitted.bound, self.rows[some]
        subjects = replace(bound, subjects=bound.subjects.with_table(design)).on(rows).subjects
        assert subjects.table is not None
        table, latent = subjects.table, {name: x[some] for name, x in self.own.items()}
        grid, slack = torch.atleast_2d(table.times), 2e-3 * known.abs().nan_to_num().amax(1, True)

        def curve(nodes: Tensor) -> Tensor:
            # The design's own times come along, to show that this is still the same curve.
            times, order = torch.cat([grid.expand(len(nodes), -1), nodes.to(grid)], 1).sort()
            try:
                moved = subjects.with_table(at_times(table, times.squeeze(0)))
                run = replace(bound, subjects=moved).run(self.fitted.shared, latent)
                mean = run.moment("mean")[0, ..., column].masked_fill(run.failed().T, torch.nan)
                mean = mean.gather(1, order.argsort().expand_as(mean)).cpu().double()
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
                raise OnlyAtItsTimes from error
            if ((mean[:, : grid.shape[1]] - known).abs() > slack).any():
                raise OnlyAtItsTimes
            return mean[:, grid.shape[1] :]

        return curve


@contextmanager
def _resumed(fitted: Fitted) -> Iterator[None]:
    """Put the fit's params in place again, since a cohort outlives the call that made it."""
    with ONE_AT_A_TIME, aside(), scoped_params(), poutine.block(), torch.no_grad():
        if fitted.fit.params:
            fitted.bound.run(fitted.shared, fitted.own)
        with holding_params(fitted.fit.params):
            yield


def _edges(design: Trajectories, start: Tensor, end: Tensor, shared: bool) -> Tensor:
    """``(N or 1, E)``: the ends of each window and the times between at which a curve may jump."""
    start, end = start[:, None], end[:, None]
    breaks = breaks_of(design, float(end.max())).clamp(start, end)
    edges = torch.cat([start, breaks, end], 1).sort().values
    if shared:
        return torch.cat([edges.unique(), end[0]])[None]
    repeated = torch.nn.functional.pad(edges.diff() == 0, (1, 0))
    count = max(2, int((~repeated).sum(1).max()))
    return torch.where(repeated, end, edges).sort().values[:, :count]


def integrate(curve: Callable[[Tensor], Tensor], edges: Tensor, eps: float) -> Exposure:
    """Of ``n`` curves that are smooth but at a few times, of which ``(n or 1, E)`` are known."""
    start, end = edges[:, :1, None], edges[:, -1:, None]
    step = torch.minimum(4 * eps * torch.maximum(start.abs(), end.abs()), (end - start) / 2)

    def split(left: Tensor, width: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        offsets = width[..., None] * torch.arange(count).to(left) / count
        left = (left[..., None] + offsets).flatten(1)
        width = width.repeat_interleave(count, 1) / count
        inward = torch.minimum(step, width[..., None] / 8) * _NODES.new_tensor([1, 0, 0, 0, -1])
        nodes = left[..., None] + width[..., None] * _NODES + inward
        nodes = nodes.clamp(start + step, end - step)
        return left, width, curve(nodes.flatten(1)).unflatten(1, (-1, 5))

    per_piece = max(2, _PANELS // edges[0, 1:].numel())
    left, width, values = split(edges[:, :-1], edges.diff(), per_piece)
    for _ in range(_ROUNDS):
        rough = _rough(values, width) & (width > 32 * step[..., 0])
        rough = rough.any(0, keepdim=True) if len(left) == 1 else rough
        count = int(rough.sum(1).max())
        if not count or left.shape[1] + 3 * count > max(_MOST_PANELS, 40 * edges.shape[1]):
            break
        order = rough.byte().argsort(dim=1, descending=True)
        chosen, kept = order[:, :count], order[:, count:]
        finer = split(left.gather(1, chosen), width.gather(1, chosen), 4)
        rest = values.take_along_dim(kept[..., None], 1)
        others = left.gather(1, kept), width.gather(1, kept), rest
        left, width, values = (torch.cat(x, 1) for x in zip(others, finer, strict=True))
    smooth = values.diff(4).abs() <= _EXTREME * values.abs().amin(2, keepdim=True)
    between = torch.where(smooth, values @ _QUARTIC, values[..., :1])
    everywhere = torch.cat([values, between], 2).flatten(1)
    return Exposure((values @ _BOOLE * width).sum(1), everywhere.amax(1), everywhere.amin(1))


def _rough(values: Tensor, width: Tensor) -> Tensor:
    """``(n, P)``: the panels that leave the area in doubt, or an extreme that they may hold."""
    error, largest = values.diff(4)[..., 0].abs(), values.abs().amax((1, 2))[:, None]
    rough = error * width / 12 > _AREA * (values.abs() @ _BOOLE * width).sum(1, keepdim=True)
    for peaks in (values.amax(2), -values.amin(2)):
        best = peaks.amax(1, keepdim=True)
        rough |= (peaks + error >= best) & (error > _EXTREME * best.abs().maximum(1e-6 * largest))
    return rough


def on_the_grid(times: Tensor, values: Tensor, start: Tensor, end: Tensor) -> Exposure:
    """Of the straight lines through ``(n, T)`` predictions, between ``(n,)`` times among them."""
    start, end = start[:, None], end[:, None]
    clipped = times.clamp(start, end)
    right = torch.searchsorted(times.contiguous(), clipped).clamp(max=times.shape[1] - 1)
    left = (right - 1).relu()
    (t0, t1), (y0, y1) = ((x.gather(1, left), x.gather(1, right)) for x in (times, values))
    line = y0.lerp(y1, ((clipped - t0) / (t1 - t0)).nan_to_num(1, inf, -inf).clamp(0, 1))
    curve = torch.where(clipped == times, values, line)
    return Exposure(torch.trapezoid(curve, clipped), curve.amax(1), curve.amin(1))
