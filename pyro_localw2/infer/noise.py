"""Put a model's misfit into its noise, as a likelihood does.

Transport matches the noise where the data varies least, and ignores what the model cannot reach,
which would make predictive intervals too narrow. So the noise that best explains the data, given
the fitted population, is compared with the noise that best explains simulations of it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import LogNormal

from .observations import gaussian_moments
from .simulation import Run, Simulation, Simulator
from .study import Study, join

_DRAWS, _UNBATCHED_DRAWS, _FEWEST_DRAWS = 2000, 100, 40
_SOLVES, _SOLVES_PER_RUN = 40_000, 5_000
_REPLICATES = 6
_MOST_VALUES = 5_000
_LARGEST_RESIDUAL = 15.0


def noise_corrections(
    simulator: Simulator, args: tuple[Any, ...], kwargs: dict[str, Any], trusted: Tensor | None
) -> dict[str, float]:
    """The factor by which each noise site should grow, for those where it clearly should.

    ``trusted`` masks wild values out. Only Normal and LogNormal observations are looked at.
    """
    (run,) = simulator.runs(1, args, kwargs)
    study = Study(run.sites)
    if Simulation.of([run], study.mask).stochastic or study.last is not None:
        return {}
    powers = _noise_sites(run)
    if not powers:
        return {}
    with torch.no_grad():
        estimates = _best_variances(simulator, args, kwargs, run, study, trusted)
    excess = estimates[0] - estimates[1:].mean(0)
    logs = estimates.log()
    clear = (logs[0] > logs[1:].mean(0) + 3 * logs[1:].std(0)) & (excess > 0.2)
    return {
        name: float(1 + excess[index]) ** (power / 2)
        for name, (index, power) in powers.items()
        if clear[index]
    }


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
    study: Study,
    trusted: Tensor | None,
) -> Tensor:
    """``(1 + replicates, sites)`` multiples of the noise variance of greatest marginal likelihood.

    The finite set of draws inflates them, but by as much for the replicates as for the data.
    """
    rows = slice(max(16, _MOST_VALUES // study.mask[0].numel()))
    replicates = Simulation.of(simulator.runs(_REPLICATES, args, kwargs, run), study.mask).values
    targets = torch.cat([study.observed[None], replicates])[:, rows]
    mask = (study.mask if trusted is None else study.mask & trusted)[rows].expand_as(targets)
    if study.limits is not None:
        mask = mask & (targets > study.limits[0][rows]) & (targets < study.limits[1][rows])
    owner = torch.tensor(
        [i for i, site in enumerate(run.sites) for _ in range(site.mask.shape[-1])]
    )
    logged = torch.tensor([isinstance(site.base, LogNormal) for site in run.sites])[owner]
    targets = torch.where(logged.to(targets.device), targets.log(), targets)
    to_sites = torch.nn.functional.one_hot(owner).to(targets)
    squares, volumes = [], []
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
            squares.append(residual.sum(-2) @ to_sites)
            volumes.append((scale.log().nan_to_num(0, 0, 0) * mask[:, None]).sum((-1, -2)))
    return _maximise(
        torch.cat(squares, 1), torch.cat(volumes, 1), mask.sum(2).to(targets) @ to_sites
    )


def _maximise(squares: Tensor, volumes: Tensor, counts: Tensor) -> Tensor:
    """Expectation-maximisation over ``(targets, draws, subjects, sites)`` sums of squares."""
    measured = counts.sum(1).clamp(min=1)
    variance = torch.ones_like(measured)
    for _ in range(12):
        weights = (-volumes - (squares / variance[:, None, None]).sum(-1) / 2).softmax(1)
        # One extreme subject, far from every draw, must not pass for noise.
        each = (weights[..., None] * squares).sum(1).minimum(4 * counts * variance[:, None])
        variance = (each.sum(1) / measured).clamp(min=1e-3)
    return variance
