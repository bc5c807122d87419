"""A bank of weighted draws for each subject, on which a population can be refitted with no solve.

The estimate of a subject's marginal likelihood is the exact integral of its quadratic model, times
the ratio of two importance sums over the same draws: one of the likelihood, and one of that model.
So it is exact where the model is, it stays smooth as a variance vanishes, and it can follow a
population that moves beyond the draws. When shared values move, the draws move with the modes.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ..population.gaussians import Gaussians, root_of
from ..population.shapes import Density
from .joint import Joint
from .modes import IMPOSSIBLE, Local, convolve, padded

_REACH = 4.0
"""A draw's log weight follows the shared values linearly for about so many nats, then levels off."""


@dataclass(frozen=True, eq=False)
class Bank:
    """``(U, K, d)`` points, with ``(U, K)`` log weights that lack only the population's density."""

    points: Tensor
    density: Tensor
    log_proposal: Tensor
    exact: Tensor
    model: Tensor
    shift: Tensor | None = None
    """``(U, d, m)``: how the points move with the shared values."""
    slopes: Tensor | None = None
    """``(2, U, K, m)``: how ``exact`` and ``model`` then change, beyond what they do at the mode."""

    def log_weights(self, prior: Density, move: Tensor) -> tuple[Tensor, Tensor]:
        """Under the likelihood, and under its quadratic model."""
        points, exact, model = self.points, self.exact, self.model
        if self.shift is not None and self.slopes is not None:
            points = points + (self.shift @ move[..., None]).mT
            gains = _REACH * ((self.slopes @ move[..., None])[..., 0] / _REACH).tanh()
            exact, model = exact + gains[0], model + gains[1]
        points = points[..., : prior.base.mean.shape[-1]]
        plain = prior.base.log_prob(points)
        return exact + (plain if prior.skew is None else prior.log_prob(points)), model + plain


def draw_bank(
    joint: Joint,
    prior: Density,
    shared: Tensor,
    local: Local,
    second: Local,
    earlier: tuple[Tensor, Tensor] | None,
    count: int,
) -> Bank:
    """``earlier`` is the points of the bank before, with their weights."""
    proposal = _proposal(joint, prior.base, local, second, earlier)
    uniform = quasi_random(len(local.point), count, 1 + joint.size)
    points = proposal.place(proposal.choose(uniform[..., 0]), torch.special.ndtri(uniform[..., 1:]))
    found, log_proposal = joint.read(points, shared), proposal.log_prob(points) + math.log(count)
    offset, size = points - local.point[:, None], joint.size
    bend = (offset @ local.fisher[:, :size, :size] * offset).sum(2) / 2
    model = (offset @ local.gradient[:, :size, None])[..., 0] - bend
    exact = (found["density"] + found["stop"]).clamp(min=2 * IMPOSSIBLE) - local.value[:, None]
    return Bank(points, found["density"], log_proposal, exact - log_proposal, model - log_proposal)


def with_slopes(joint: Joint, bank: Bank, local: Local, shared: Tensor) -> Bank:
    """One more solve of the bank for each shared value."""
    if not len(shared):
        return bank
    size, fisher = joint.size, local.fisher
    shift = -local.root @ local.root.mT @ fisher[:, :size, size:]
    tangent = torch.cat([shift, torch.eye(len(shared)).to(shift).expand(len(shift), -1, -1)], 1)
    bend = fisher @ tangent
    steps = shared_steps(local, 0.3 * math.sqrt(len(joint.labels) / len(shift)))
    moved = [
        joint.log_density(bank.points + (shift @ step)[:, None], shared + step)
        for step in steps.diag()
    ]
    rise = (torch.stack(moved, 2) - bank.density[..., None]) / steps
    at_mode = local.gradient[:, None] @ tangent - (tangent * bend).sum(1, keepdim=True) * steps / 2
    model = (local.point[:, None] - bank.points) @ bend[:, :size]
    return replace(
        bank, shift=shift, slopes=torch.stack([(rise - at_mode).nan_to_num(0, 0, 0), model])
    )


def shared_steps(local: Local, length: float) -> Tensor:
    """Steps of so many SDs, as one subject would know each shared value."""
    size = local.point.shape[1]
    absorbed = (local.root.mT @ local.fisher[:, :size, size:]).square().sum(1)
    left = (local.fisher.diagonal(0, 1, 2)[:, size:] - absorbed).clamp(min=0)
    return (length / left.quantile(0.75, dim=0).sqrt()).clamp(2e-4, 0.03)


def _proposal(
    joint: Joint,
    prior: Gaussians,
    local: Local,
    second: Local,
    earlier: tuple[Tensor, Tensor] | None,
) -> Gaussians:
    """The quadratic model's posterior, a second mode, a wide one, and the population."""
    size, none = joint.size, local.point.new_zeros(0)
    evidence, factor, half = convolve(local, prior, none)
    offset = torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]
    roots = root_of(torch.cholesky_inverse(factor))
    near = Gaussians(evidence.log_softmax(1), local.point[:, None] + offset, 1.1 * roots)
    centre, spread = local.point, local.root @ local.root.mT
    if earlier is not None:
        points, weights = earlier
        trust = 1 / (1 + (size + 2) * weights.square().sum(1))[:, None]
        mean = (weights[:, None] @ points)[:, 0]
        scatter = (points - mean[:, None]).mT * weights[:, None] @ (points - mean[:, None])
        centre, spread = centre.lerp(mean, trust), spread.lerp(scatter, trust[..., None])
    whole = prior.merged()
    other = convolve(second, whole, none)[0][:, 0] - convolve(local, whole, none)[0][:, 0]
    share = 0.5 * other.nan_to_num(-math.inf).sigmoid().clamp(0.1, 0.5) * apart(local, second.point)
    kept = torch.arange(size) >= joint.width
    root = torch.nn.functional.pad(whole.root, (0, size - joint.width) * 2) + kept.diag()
    broad = Gaussians(
        whole.log_weight, padded(whole.mean, size) + (local.point * kept)[:, None], root
    )
    parts = [
        (0.6 - share, near),
        (share + 1e-30, Gaussians.one(second.point, 1.2 * second.root)),
        (torch.full_like(share, 0.3), Gaussians.one(centre, 1.5 * root_of(spread))),
        (torch.full_like(share, 0.1), broad),
    ]
    return Gaussians.blend(parts)


def apart(local: Local, point: Tensor) -> Tensor:
    """Whether each point is outside the bulk of its unit's posterior."""
    white = torch.linalg.solve_triangular(local.root, (point - local.point)[..., None], upper=False)
    return white.square().sum((1, 2)) > 4 + point.shape[1]


def quasi_random(units: int, count: int, width: int) -> Tensor:
    """``(units, count, width)`` Sobol points, shifted for each unit. They are the same each time.

    So the likelihood is one function of the parameters, and nested fits share most of its error.
    """
    shifts = torch.rand(
        units, 1, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    # A digital shift keeps the points' stratification, which a sum would lose.
    bits = _sobol(count, width) ^ (shifts * 2**30).long()
    return (bits.double() + 0.5) / 2**30


@cache
def _sobol(count: int, width: int) -> Tensor:
    engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=0)
    return (engine.draw(count, dtype=torch.float64) * 2**30).long()
