"""Numbers of each subject's trajectory, whose means say most of what a study says."""

import torch
from torch import Tensor

from ...model.run import Simulation
from ...model.study import Study
from ...settings import SETTINGS
from ...transport.residuals import Regrid, hold_after

_AXES, _PAIRED, _BENT = 16, 5, 3
_MOST_COORDINATES, _MOST_FEATURES, _MOST_POINTS = 192, 640, 16_384


class Features:
    """Principal axes of the residuals, their roughness, products and bends, by design.

    They are fixed by ``pilots``, and never by the data.
    """

    def __init__(self, study: Study, pilots: Simulation) -> None:
        self.study, self.regrid = study, Regrid.plan(study.times, study.mask, torch.float64)
        self.groups, self.basis = _design_basis(study)
        values = self._recorded(pilots).double()
        counts = len(values) * self.groups.bincount()[:, None, None]

        def pooled(x: Tensor) -> Tensor:
            total = x.new_zeros(len(counts), *x.shape[2:]).index_add_(0, self.groups, x.sum(0))
            return (total / counts)[self.groups]

        self.centre = pooled(values)
        scale = pooled((values - self.centre).abs()) * 1.25
        floor = 1e-3 * scale.mean((0, 1)) + 1e-5 * self.centre.abs() + 1e-30
        self.scale = torch.where(scale > 0, scale, 1e3 * floor).maximum(floor)
        rows = torch.randperm(len(study))[: max(1, _MOST_POINTS // len(values))].to(values.device)
        residual = self._residuals(values[:, rows], rows)
        points = _coordinates(residual).flatten(0, 1)
        variances, axes = torch.linalg.eigh(points.T @ points / len(points))
        self.variances, self.axes = variances.flip(0).clamp(min=0), axes.flip(1)
        sizes = self._log_sizes(residual).flatten(0, 1)
        self.sizes = (
            sizes.sum(0) / len(sizes),
            (sizes - sizes.mean(0)).square().mean(0).sqrt() + 0.1,
        )

    def of_data(self, rows: Tensor) -> Tensor:
        """``(1, n, F)``."""
        study = self.study
        return self._of(hold_after(study.observed, study.last)[None, rows].double(), rows)

    def of(self, simulation: Simulation, rows: Tensor) -> Tensor:
        """``(K, n, F)``, for a simulation of these rows of the study."""
        return self._of(self._recorded(simulation, rows).double(), rows)

    def _recorded(self, simulation: Simulation, rows: Tensor | slice = slice(None)) -> Tensor:
        values, limits = simulation.solved(simulation.values), self.study.limits
        values = values if limits is None else values.clamp(*(x[rows] for x in limits))
        return hold_after(values, simulation.last)

    def _residuals(self, values: Tensor, rows: Tensor) -> Tensor:
        mask = self.study.mask[rows]
        residual = 3 * ((values - self.centre[rows]) / (3 * self.scale[rows])).asinh() * mask
        if self.regrid is None:
            return residual
        return Regrid(self.regrid.sources[rows], self.regrid.shares[rows])(residual)

    def _log_sizes(self, residual: Tensor) -> Tensor:
        """Of what the leading axes leave, and of the steps in time: noise, volatility and jumps."""
        energy = (_coordinates(residual) @ self.axes).square()
        rank = int((self.variances > 1e-9).sum())
        sizes = [energy[..., x:].sum(-1, keepdim=True) for x in {max(1, rank // 2), 3} if x < rank]
        if residual.shape[-2] > 8:
            steps = residual.diff(dim=-2)[..., :3].abs()
            sizes += [steps.mean(-2).square(), steps.pow(4).mean(-2).sqrt()]
        return (torch.cat([energy[..., :0], *sizes], -1) + 1e-7).log()

    def _of(self, values: Tensor, rows: Tensor) -> Tensor:
        residual, (mean, sd) = self._residuals(values, rows), self.sizes
        rank = min(_AXES, max(1, int((self.variances > 1e-9).sum())))
        spread = (self.variances[:rank] + SETTINGS.least_noise).sqrt()
        axes = 4 * (_coordinates(residual) @ self.axes[:, :rank] / (4 * spread)).tanh()
        sizes = 4 * ((self._log_sizes(residual) - mean) / (4 * sd)).tanh()
        main = torch.cat([axes[..., :_PAIRED], sizes], -1)
        left, right = torch.triu_indices(main.shape[-1], main.shape[-1], 1)
        bent, linear = axes[..., :_BENT], torch.cat([main, axes[..., _PAIRED:]], -1)
        bump = (-bent.square()).exp()
        plain = [linear, linear.square() / 2]
        plain += [main[..., left] * main[..., right], (2 * bent).tanh(), 2 * bump, 3 * bent * bump]
        features, basis = torch.cat(plain, -1), self.basis[rows]
        crossed = features
        if (1 + basis.shape[1]) * features.shape[-1] > _MOST_FEATURES:
            crossed = torch.cat([main, main.square() / 2], -1)
            crossed = crossed[..., : _MOST_FEATURES // basis.shape[1]]
        return torch.cat([features, (crossed[..., None] * basis[:, None]).flatten(-2)], -1)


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
