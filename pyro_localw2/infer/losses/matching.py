"""The default distance: debiased transport between residuals, summed over views."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...model.run import Simulation
from ...model.study import Study
from ...settings import SETTINGS
from ...transport.blocks import nearest_blocks, radius_blocks
from ...transport.debiased import Debiased, debiased_w2
from ...transport.fused import Compared, covers, divergences
from ...transport.residuals import BOUND, Regrid, Residuals, hold_after
from ...transport.views import View, apply_views, update_views
from ..notices import Notices
from .objective import Distance
from .wild import WildValues

_FAILURE_COST = 4 * BOUND**2
"""More than any point within the bound can add to the loss, or take from it."""
_HISTORY_VALUES = 2_000_000


class _KnownGradient(torch.autograd.Function):
    """A value whose gradient is known for each of the clouds."""

    @staticmethod
    def forward(ctx: Any, value: float, gradients: list[Tensor], *clouds: Tensor) -> Tensor:
        ctx.gradients = gradients
        return clouds[0].new_tensor(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plain = grad.is_cpu and not grad.requires_grad and float(grad) == 1
        return None, None, *(x if plain else x * grad for x in ctx.gradients)


class Matching:
    """All that the default loss knows about one set of subjects, learned from simulations."""

    def __init__(
        self,
        study: Study,
        pilots: Simulation,
        views: Sequence[View],
        divergence: Callable[[Tensor, np.ndarray, float], Debiased],
        radius: float | None,
        pooled: bool,
        notices: Notices,
        steps: int,
    ) -> None:
        self.views, self.radius, self.notices = deepcopy(list(views)), radius, notices
        self.divergence = divergence
        self.steps, self.due = steps, steps + 4
        self.history: list[tuple[Tensor, Tensor | None]] = []
        self.wild = WildValues()
        values = pilots.solved(pilots.values)
        self.residuals = Residuals(values, study.observed, study.mask, pooled)
        self._arrange(study)
        self._update_views(values, pilots.last)
        self._map_data()

    def adopt(self, study: Study) -> None:
        """Compare with these subjects from now on."""
        self._arrange(study)
        self._map_data()

    def _arrange(self, study: Study) -> None:
        self.study, self.gaps = study, not study.mask.all()
        self.regrid = Regrid.plan(study.times, study.mask, study.observed.dtype)

    def __call__(self, simulation: Simulation) -> Distance:
        if torch.is_grad_enabled() and self.steps >= self.due and self.history:
            self._refresh()
        values, mask = simulation.censored(self.study), self.study.mask if self.gaps else None
        given = Compared(
            self.residuals, self.regrid, mask, self.data, self.reach, self.views, self._blocks
        )
        if self.divergence is debiased_w2 and covers(given, values):
            gradient, parts, excess = divergences(given, values, simulation.last, simulation.failed)
            clouds, gradients, cost = [values], [gradient], None
            if simulation.failures or excess.any():
                cost = _charged(simulation.failed, torch.from_numpy(excess).to(values))
        else:
            residual = hold_after(self.residuals(values), simulation.last)
            residual, cost = self._bounded(residual, simulation)
            residual = self.regrid(residual) if self.regrid else residual
            clouds, parts = self._divergences(torch.cat([self.data[None], residual]))
            gradients = [part.gradient for _, part in parts]
        loss = _KnownGradient.apply(sum(part.value for _, part in parts), gradients, *clouds)
        if torch.is_grad_enabled():
            self._remember(simulation)

        def potential() -> Tensor:
            total = values.new_zeros(simulation.failed.shape, dtype=torch.float64)
            for pair, part in parts:
                total[pair : pair + 2] += part.potential.view(-1, 2, total.shape[1]).sum(0)
            return total if cost is None else total + cost.detach() / cost.numel()

        chance = sum(part.chance for _, part in parts)
        pairs = [0.0] * (len(values) // 2)
        for pair, part in parts:
            pairs[pair // 2] += part.value
        if cost is not None:
            costs = cost.detach().view(len(pairs), -1).sum(1) / cost.numel()
            pairs = [x + y for x, y in zip(pairs, costs.tolist(), strict=True)]
        return Distance(loss if cost is None else loss + cost.mean(), potential, chance, pairs)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and numbers that let a fit resume exactly."""
        names = ("steps", "due", "history", "data", "reach", "odd")
        views = [getattr(*place) for view in self.views for place in _tensors_of(view)]
        return {name: getattr(self, name) for name in names} | {
            "residuals": vars(self.residuals),
            "wild": vars(self.wild),
            "views": views,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.residuals).update(state.pop("residuals"))
        self.wild = WildValues(**state.pop("wild"))
        places = [place for view in self.views for place in _tensors_of(view)]
        for place, tensor in zip(places, state.pop("views"), strict=True):
            setattr(*place, tensor)
        vars(self).update(state)
        self._choose_rows(self.odd)

    def _divergences(self, paths: Tensor) -> tuple[list[Tensor], list[tuple[int, Debiased]]]:
        """The clouds that were compared, and for each its first simulation and its divergence."""
        clouds, parts, pairs = [], [], len(paths) // 2
        for view, points in zip(self.views, apply_views(self.views, paths), strict=True):
            _check_clouds(view, points, paths)
            blocks = self._blocks(getattr(view, "neighbours", SETTINGS.neighbours))
            for pair in range(0, 2 * pairs, 2):
                chosen = points if pairs == 1 else points[[0, pair + 1, pair + 2]]
                weight = getattr(view, "weight", 1.0) / pairs / sum(block.size for block in blocks)
                fields = zip(*(self.divergence(chosen, x, weight) for x in blocks), strict=True)
                clouds.append(chosen)
                parts.append((pair, Debiased(*(sum(x[1:], x[0]) for x in fields))))
        return clouds, parts

    def _blocks(self, size: int) -> list[np.ndarray]:
        if self.radius is None or self.context is None:
            context: Any = self.context
            if context is not None and self.study.observed.is_cuda:
                context = torch.from_numpy(context).to(self.study.observed.device)
            return [self.rows[nearest_blocks(context, len(self.rows), size)]]
        return [self.rows[block] for block in radius_blocks(self.context, self.radius, size)]

    def _bounded(self, residual: Tensor, simulation: Simulation) -> tuple[Tensor, Tensor | None]:
        """Clip the draws, and charge for those out of range: a huge one could lower the loss."""
        if self.gaps:
            residual = residual * self.study.mask
        low, high = residual.detach().aminmax()
        if max(-float(low), float(high)) <= BOUND and not simulation.failures:
            return residual, None
        failed = simulation.failed
        residual = residual.masked_fill(failed[..., None, None], 0.0)
        excess = (residual.abs().amax((-1, -2)) - self.reach).relu()
        return residual.clamp(-BOUND, BOUND), _charged(failed, excess)

    def _remember(self, simulation: Simulation) -> None:
        self.steps += 1
        room = min(8, max(1, _HISTORY_VALUES // simulation.values.numel()))
        if self.steps > self.due - room:
            values = simulation.solved(simulation.values.detach())
            self.history.append((values, simulation.last))

    def _refresh(self) -> None:
        """Follow the population: often while it moves fast, and less often later."""
        values = torch.cat([values for values, _ in self.history])
        lasts = [last for _, last in self.history if last is not None]
        self.history, self.due = [], self.steps + min(4 + self.steps // 8, 32)
        self.residuals.update(values, self.study.observed, self.study.mask)
        self._update_views(values, torch.cat(lasts) if lasts else None)
        self._map_data()

    def _update_views(self, values: Tensor, last: Tensor | None) -> None:
        study = self.study
        residual = hold_after(self.residuals(study.censored(values)), last)
        self.wild.calibrate(residual[:2], study.mask)
        residual = residual.clamp_(-BOUND, BOUND)
        residual = self.regrid(residual) if self.regrid else residual
        update_views(self.views, residual)

    def _choose_rows(self, odd: Tensor) -> None:
        study, self.odd = self.study, odd
        self.rows = (study.mask.flatten(1).any(1).cpu() & ~odd).nonzero()[:, 0].numpy()
        context = study.design if self.radius is None else study.context
        self.context = None if context is None else context.double().numpy()[self.rows]

    def _map_data(self) -> None:
        study = self.study
        residual = hold_after(self.residuals(study.observed), study.last) * study.mask
        notices = self.notices if self.steps >= SETTINGS.wild_from else None
        self._choose_rows(self.wild.odd_subjects(residual, study, notices))
        residual = residual * ~self.odd.to(residual.device)[:, None, None]
        residual = self.wild.tame(residual, study, notices)
        self.reach = max(BOUND, float(residual.abs().max()) + 1)
        residual = residual.clamp(-BOUND, BOUND)
        self.data = self.regrid(residual) if self.regrid else residual


def _charged(failed: Tensor, excess: Tensor) -> Tensor:
    return _FAILURE_COST * (failed | (excess > 0)) + excess


def _tensors_of(view: View) -> Iterator[tuple[View, str]]:
    """Where a view, and the views inside it, keep what they have learned."""
    for name, value in getattr(view, "__dict__", {}).items():
        if isinstance(value, Tensor):
            yield view, name
        elif hasattr(value, "update") and callable(value):
            yield from _tensors_of(value)


def _check_clouds(view: View, points: Tensor, paths: Tensor) -> None:
    if points.dim() != 4 or (points.shape[0], points.shape[2]) != paths.shape[:2]:
        raise ValueError(
            f"The view {view!r} returned shape {tuple(points.shape)} for residuals of shape "
            f"{tuple(paths.shape)}. It must return "
            f"({len(paths)}, clouds, {paths.shape[1]}, features)."
        )
