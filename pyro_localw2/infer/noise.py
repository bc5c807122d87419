"""Put a model's misfit into its noise, as a likelihood does.

Transport matches the noise where the data varies least, and ignores what the model cannot reach,
which would make predictive intervals too narrow. So the noise that best explains the data, given
the fitted population, is compared with the noise that best explains simulations of it.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import LogNormal

from .observations import gaussian_moments
from .simulation import Run, Simulation, Simulator
from .study import Study, join
from .subjects import Subjects

_DRAWS, _UNBATCHED_DRAWS, _FEWEST_DRAWS = 2000, 100, 40
_SOLVES, _SOLVES_PER_RUN = 20_000, 5_000
_REPLICATES = 6
_MOST_VALUES = 5_000
_LARGEST_RESIDUAL = 15.0
_COARSE = 1.5
"""Draws that inflate a known variance by more than this are too far apart to measure it."""
_NEAREST = 24
_EXTREME = 4.0
"""A subject's variance counts up to this multiple: one far from every draw is not noise."""


def noise_corrections(
    simulator: Simulator, subjects: Subjects, kwargs: dict[str, Any], trusted: Tensor | None
) -> dict[str, float]:
    """The factor by which each noise site should grow, for those where it should.

    ``trusted`` is the mask without wild values. Only Normal and LogNormal sites are looked at.
    """
    args, rows, run = _some_subjects(simulator, subjects, kwargs)
    study = Study(run.sites)
    if Simulation.of([run], study.mask).stochastic or study.last is not None:
        return {}
    powers = _noise_sites(run)
    if not powers:
        return {}
    trusted = study.mask if trusted is None else trusted[rows]
    with torch.no_grad():
        estimates = _best_variances(simulator, args, kwargs, run, trusted)
    excess = estimates[0] - estimates[1:].mean(0)
    clear = excess > estimates[1:].std(0).clamp(min=0.1)
    return {
        name: float(1 + excess[index]) ** (power / 2)
        for name, (index, power) in powers.items()
        if clear[index]
    }


def _enough(study: Study) -> Tensor:
    """Evenly spaced subjects, with as many values as the estimate needs."""
    count = min(len(study), max(64, _MOST_VALUES // study.mask[0].numel()))
    return torch.arange(count) * len(study) // count


def _some_subjects(
    simulator: Simulator, subjects: Subjects, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], Tensor | slice, Run]:
    """The model's arguments for `_enough` subjects if it takes a part, their rows, and a run."""
    (run,) = simulator.runs(1, subjects.args, kwargs)
    rows = _enough(Study(run.sites))
    if len(rows) < len(run.sites[0].mask) == subjects.count and subjects.table is not None:
        with suppress(Exception):  # whatever a model raises on a part, it runs on the whole
            return (args := subjects.take(rows)), rows, simulator.runs(1, args, kwargs)[0]
    return subjects.args, slice(None), run


def _noise_sites(run: Run) -> dict[str, tuple[int, float]]:
    """Positive shared sites that move a scale and no mean: which site's, and by what power."""
    shared = {
        site["name"]: site["value"]
        for site in run.latent(per_subject=False)
        if site["infer"].get("learned") and site["value"].numel() == 1 and site["value"] > 0
    }
    moments = [gaussian_moments(site) for site in run.sites]
    if not shared or None in moments:
        return {}

    def slopes(output: Tensor) -> Tensor:
        if not output.requires_grad:
            return torch.zeros(len(shared))
        grads = torch.autograd.grad(
            output, list(shared.values()), retain_graph=True, materialize_grads=True
        )
        return torch.tensor(
            [float(g * x.detach()) for g, x in zip(grads, shared.values(), strict=True)]
        )

    pairs = [(pair, site.mask) for pair, site in zip(moments, run.sites, strict=True) if pair]
    moves_mean = sum(slopes(loc[0][mask].square().sum()).abs() for (loc, _), mask in pairs) != 0
    moves_scale = torch.stack(
        [slopes(scale[0][mask & (scale[0] > 0)].log().mean()) for (_, scale), mask in pairs]
    )
    moves_scale = moves_scale.nan_to_num().masked_fill(torch.as_tensor(moves_mean), 0.0)
    return {
        name: (int(column.argmax()), 1 / float(moves_scale[column.argmax()].sum()))
        for name, column in zip(shared, moves_scale.T, strict=True)
        if column.max() > 0 and moves_scale[column.argmax()].sum() > 0.25
    }


def _best_variances(
    simulator: Simulator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    run: Run,
    trusted: Tensor,
) -> Tensor:
    """``(1 + replicates, sites)`` multiples of the noise variance of greatest marginal likelihood.

    The finite set of draws inflates them, but by as much for the replicates as for the data.
    """
    study = Study(run.sites)
    rows = _enough(study)
    replicates = Simulation.of(simulator.runs(_REPLICATES, args, kwargs, run), study.mask).values
    targets = torch.cat([study.observed[None], replicates])[:, rows]
    mask = trusted[rows].expand_as(targets)
    if study.limits is not None:
        mask = mask & (targets > study.limits[0][rows]) & (targets < study.limits[1][rows])
    owner = torch.tensor(
        [i for i, site in enumerate(run.sites) for _ in range(site.mask.shape[-1])]
    )
    logged = torch.tensor([isinstance(site.base, LogNormal) for site in run.sites])[owner]
    targets = torch.where(logged.to(targets.device), targets.log(), targets)
    to_sites = torch.nn.functional.one_hot(owner).to(targets)
    squares, volumes, curves = [], [], []
    draws = max(
        _FEWEST_DRAWS,
        min(_DRAWS if simulator.batchable else _UNBATCHED_DRAWS, _SOLVES // len(study)),
    )
    at_once = min(draws, max(1, _SOLVES_PER_RUN // len(study)))
    for _ in range(draws // at_once):
        for each in simulator.runs(at_once, args, kwargs, run):
            moments = [pair for site in each.sites if (pair := gaussian_moments(site))]
            loc, scale = (join(part, 1.0)[:, rows] for part in zip(*moments, strict=True))
            scale = scale.abs().clamp(min=1e-30)
            residual = ((targets[:, None] - loc) / scale).nan_to_num(_LARGEST_RESIDUAL).abs_()
            residual = residual.clamp_(max=_LARGEST_RESIDUAL).square_().mul_(mask[:, None])
            curves.append(torch.stack([loc, scale], 1))
            squares.append(residual.sum(-2) @ to_sites)
            volumes.append((scale.log().nan_to_num(0, 0, 0) * mask[:, None]).sum((-1, -2)))
    misses, counts = torch.cat(squares, 1), mask.sum(2).to(targets) @ to_sites
    estimates = _maximise(misses, torch.cat(volumes, 1), counts)
    if estimates[1:].mean(0).max() < _COARSE:
        return estimates
    width = sum(site["value"].numel() for site in run.latent(per_subject=True)) // len(study)
    left = _off_the_surface(targets, mask, torch.cat(curves), misses.sum(-1), width) @ to_sites
    measured = counts.sum(1).clamp(min=1)
    return left.minimum(_EXTREME * counts * (left.sum(1) / measured)[:, None]).sum(1) / measured


def _off_the_surface(
    targets: Tensor, mask: Tensor, curves: Tensor, misses: Tensor, width: int
) -> Tensor:
    """``(targets, N, D)`` sums of squares that no move between the nearest draws can remove.

    Near a subject's best fit its curves form a surface of ``width`` dimensions, which the leading
    axes of the nearest ones span.
    """
    nearest = misses.topk(min(_NEAREST, len(curves)), 1, largest=False).indices.mT
    loc, scale = curves[nearest, :, torch.arange(targets.shape[1])[:, None]].unbind(3)
    residual = ((targets[:, :, None] - loc) / scale[:, :, :1]).nan_to_num(0, 0, 0)
    residual = (residual * mask[:, :, None]).flatten(3).double()
    centre = residual.mean(2, keepdim=True)
    axes = torch.linalg.svd(residual - centre, full_matrices=False).Vh
    values = mask.sum((2, 3))[..., None, None]
    rank = (values // 2).clamp(max=min(width, _NEAREST // 2))
    axes = axes * (torch.arange(axes.shape[2], device=axes.device)[:, None] < rank)
    left = (centre - centre @ axes.mT @ axes).clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    squares = left.square() * values / (values - rank).clamp(min=1)
    return squares.view(mask.shape).sum(2).to(targets)


def _maximise(squares: Tensor, volumes: Tensor, counts: Tensor) -> Tensor:
    """Expectation-maximisation over ``(targets, draws, subjects, sites)`` sums of squares."""
    measured = counts.sum(1).clamp(min=1)
    variance = torch.ones_like(measured)
    for _ in range(12):
        weights = (-volumes - (squares / variance[:, None, None]).sum(-1) / 2).softmax(1)
        each = (weights[..., None] * squares).sum(1).minimum(_EXTREME * counts * variance[:, None])
        variance = (each.sum(1) / measured).clamp(min=1e-3)
    return variance
