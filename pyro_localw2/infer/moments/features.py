"""Numbers of each subject's trajectory, whose means say most of what a study says."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ...model.run import Simulation
from ...model.study import Study
from ...settings import SETTINGS
from ...transport.residuals import Regrid, hold_after

_AXES, _PAIRED, _BENT = 16, 5, 3
_MOST_COORDINATES, _MOST_FEATURES, _MOST_POINTS = 192, 640, 16_384


class Features:
    """Principal axes of the residuals, their roughness, products and nonlinear terms, by design.

    They are fixed by ``pilots``, and never by the data.
    """

    def __init__(self, study: Study, pilots: Iterable[tuple[Tensor, Simulation]]) -> None:
        """``pilots`` are some rows and their simulations, until all subjects have had theirs."""
        self.study, self.regrid = study, Regrid.plan(study.times, study.mask, torch.float64)
        self.groups, self.basis = _design_basis(study)
        self.centre, scale = study.observed.new_empty((2, *study.mask.shape), dtype=torch.float64)
        for some, simulation in pilots:
            values = self._recorded(simulation, some).double()
            groups = self.groups[some].unique(return_inverse=True)[1]
            self.centre[some] = _pooled(values, groups)
            scale[some] = _pooled((values - self.centre[some]).abs(), groups) * 1.25
        floor = self.centre.abs().mul_(1e-5).add_(1e-3 * scale.mean((0, 1)) + 1e-30)
        self.scale = torch.where(scale == 0, 1e3 * floor, scale, out=scale).clamp_(min=floor)
        rows = torch.randperm(len(some))[: max(1, _MOST_POINTS // len(values))]
        residual = self._residuals(values[:, rows], some[rows])
        points = _coordinates(residual).flatten(0, 1)
        variances, axes = torch.linalg.eigh(points.T @ points / len(points))
        self.variances, self.axes = variances.flip(0).clamp(min=0), axes.flip(1)
        sizes = self._measure(residual)[1].flatten(0, 1)
        self.sizes = sizes.mean(0), (sizes - sizes.mean(0)).square().mean(0).sqrt() + 0.1

    def of_data(self, rows: Tensor) -> Tensor:
        """``(1, n, F)``, for these rows of the data."""
        last = None if self.study.last is None else self.study.last[rows]
        return self._crossed(hold_after(self.study.observed[rows], last)[None], rows)

    def of(self, simulation: Simulation, rows: Tensor) -> Tensor:
        """``(K, n, F)``, for a simulation of these rows of the study."""
        return self._crossed(self._recorded(simulation, rows), rows)

    def means(self, simulation: Simulation, rows: Tensor) -> Tensor:
        """``(K, F)``: the mean of `of` over the subjects."""
        features, crossed = self._of(self._recorded(simulation, rows), rows)
        sums = [features.sum(1), (crossed.mT @ self.basis[rows]).flatten(1)]
        return torch.cat(sums, 1) / len(rows)

    def _crossed(self, values: Tensor, rows: Tensor) -> Tensor:
        features, crossed = self._of(values, rows)
        return torch.cat([features, (crossed[..., None] * self.basis[rows, None]).flatten(-2)], -1)

    def _recorded(self, simulation: Simulation, rows: Tensor) -> Tensor:
        values = self.study.censored(simulation.solved(simulation.values), rows)
        return hold_after(values, simulation.last)

    def _residuals(self, values: Tensor, rows: Tensor) -> Tensor:
        plain = (values - self.centre[rows]).div_(3 * self.scale[rows])
        # Torch's asinh takes one number at a time.
        bent = torch.from_numpy(np.arcsinh(plain.numpy())) if plain.is_cpu else plain.asinh()
        residual = bent.mul_(3 * self.study.mask[rows])
        if self.regrid is None:
            return residual
        return Regrid(self.regrid.sources[rows], self.regrid.shares[rows])(residual)

    def _measure(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The leading coordinates; and the log sizes of what they leave, and of the steps in time.

        Those show noise, volatility and jumps.
        """
        rank, points = int((self.variances > 1e-9).sum()), _coordinates(residual)
        leading = points @ self.axes[:, : max(_AXES, rank // 2)]
        whole, ranks = _energy(points), [x for x in {max(1, rank // 2), 3} if x < rank]
        sizes = [(whole - _energy(leading[..., :x])).relu_() for x in ranks]
        if residual.shape[-2] > 8:
            steps = residual[..., :3].mT.contiguous().diff().abs_()
            sizes.append(steps.mean(-1).square())
            sizes.append((_energy(steps.square_())[..., 0] / steps.shape[-1]).sqrt())
        logs = (torch.cat([whole[..., :0], *sizes], -1) + 1e-7).log()
        return leading[..., : min(_AXES, max(1, rank))], logs

    def _of(self, values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and those of them that are crossed with the design."""
        (leading, sizes), (mean, sd) = self._measure(self._residuals(values, rows)), self.sizes
        spread = (self.variances[: leading.shape[-1]] + SETTINGS.least_noise).sqrt()
        axes, sizes = 4 * (leading / (4 * spread)).tanh(), 4 * ((sizes - mean) / (4 * sd)).tanh()
        main = torch.cat([axes[..., :_PAIRED], sizes], -1)
        left, right = torch.triu_indices(main.shape[-1], main.shape[-1], 1)
        bent, linear = axes[..., :_BENT], torch.cat([main, axes[..., _PAIRED:]], -1)
        bump = (-bent.square()).exp()
        plain = [linear, linear.square() / 2]
        plain += [main[..., left] * main[..., right], (2 * bent).tanh(), 2 * bump, 3 * bent * bump]
        features, columns = torch.cat(plain, -1), self.basis.shape[1]
        if (1 + columns) * features.shape[-1] <= _MOST_FEATURES:
            return features, features
        return features, torch.cat([main, main.square() / 2], -1)[..., : _MOST_FEATURES // columns]


def _pooled(values: Tensor, groups: Tensor) -> Tensor:
    """The mean over the copies, and over the subjects of each one's group."""
    counts = len(values) * groups.bincount()[:, None, None]
    total = values.new_zeros(len(counts), *values.shape[2:]).index_add_(0, groups, values.sum(0))
    return (total / counts)[groups]


def _energy(points: Tensor) -> Tensor:
    return torch.linalg.vector_norm(points, dim=-1, keepdim=True).square()


def _coordinates(residual: Tensor) -> Tensor:
    """Each path as a vector. On a dense grid, neighbouring times are averaged."""
    times, channels = residual.shape[-2:]
    if times > (bins := max(1, _MOST_COORDINATES // channels)):
        pooled = torch.nn.functional.adaptive_avg_pool1d(residual.mT.flatten(0, 1), bins)
        return pooled.reshape(*residual.shape[:2], -1)
    return residual.flatten(-2)


def _design_basis(study: Study) -> tuple[Tensor, Tensor]:
    """Each subject's group of like designs, and ``(N, B)`` centred functions of its design."""
    count, device = len(study), study.mask.device
    design = torch.zeros(count, 1) if study.design is None else study.design
    groups = design.unique(dim=0, return_inverse=True)[1]
    if (kinds := int(groups.max()) + 1) <= min(48, count // 8):
        basis = torch.nn.functional.one_hot(groups).double()
    else:
        if design.shape[1] > 8:
            design = torch.svd_lowrank(design, min(8, count))[0]
        ordered = design.T.contiguous().sort(1).values
        ranks = (torch.searchsorted(ordered, design.T.contiguous()).T / count).double() - 0.5
        degrees = range(1, max(1, 6 // design.shape[1]) + 1)
        basis = torch.cat([ranks**degree for degree in degrees], 1)
    axes, sizes, _ = torch.linalg.svd(basis - basis.mean(0), full_matrices=False)
    kept = (sizes > 1e-6) & (kinds > 1)
    return groups.to(device), (axes[:, kept] * count**0.5).to(device)
