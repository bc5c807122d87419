"""A bank of weighted draws for each subject, on which a population can be refitted with no solve.

The estimate of a subject's marginal likelihood is the exact integral of its quadratic model, times
the ratio of two importance sums over the same draws: one of the likelihood, and one of that model.
So it is exact where the model is, and it can follow a population that moves beyond the draws.

Reweighting alone fails in two cases, and there the draws move as well. When shared values move,
they follow the modes. And along an axis where the population is too thin for a subject's data to
say much, they keep their place in the population, so that a variance may vanish smoothly.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..population.gaussians import Gaussians, root_of
from ..population.shapes import Density
from ..settings import SETTINGS
from .following import ridges
from .joint import Joint
from .modes import IMPOSSIBLE, Local, convolve, padded


class Motion(NamedTuple):
    """How a bank follows ``m`` shared values and then ``t`` thin axes."""

    tangent: Tensor
    """``(U, d, m + t)``: the way of the points."""
    slopes: Tensor
    """``(2, U, K, m)``: of the exact and the modelled log weight, less that at the mode."""
    surplus: Tensor
    """``(U, K, t)``: the likelihood's slope beyond its model's, times the draw's first weight."""
    pull: Tensor
    """``(U, K, t)``: the model's slope."""
    bend: Tensor
    """``(U, m + t, t)``: its curvature."""
    thin: Tensor
    place: Tensor
    """``(U, K, t)``: the points along the population's whitened axes ``thin``."""
    follows: Tensor
    """``(U, 1, t)``: false for the odd subject whose data do pin such an axis."""


@dataclass(frozen=True, eq=False)
class Bank:
    """``(U, K, d)`` points, with ``(U, K)`` log weights that lack only the population's density."""

    points: Tensor
    density: Tensor
    exact: Tensor
    model: Tensor
    first: tuple[Tensor, Tensor] | None = None
    """The log ratio and the effective number of draws, under the population that drew them."""
    motion: Motion | None = None

    def weigh(self, prior: Density, move: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log weights under the likelihood and under its model, and their sums' log ratio."""
        points, exact, model, width = self.points, self.exact, self.model, prior.base.mean.shape[-1]
        extra: Tensor | float = 0.0
        if (motion := self.motion) is not None and (shared := move.shape[1]):
            points = points + move[:, None] @ motion.tangent[..., :shared].mT
            gains = _levelled((motion.slopes @ move[..., None])[..., 0], SETTINGS.reach)
            exact, model = exact + gains[0], model + gains[1]
        if motion is not None and len(motion.thin):
            whole, tangent = prior.base.merged(), motion.tangent[..., shared:]
            axes = whole.whitener[:, 0, motion.thin]
            off = motion.place - (points[..., :width] - whole.mean) @ axes.mT
            along = off @ torch.linalg.inv_ex(axes @ tangent[:, :width]).inverse.mT
            along = along * motion.follows
            points = points + along @ tangent.mT
            bent = move[:, None] @ motion.bend[:, :shared] + along @ motion.bend[:, shared:] / 2
            common = ((motion.pull - bent) * along).sum(-1)
            exact, model = exact + common, model + common
            # Only to first order: the spread of these slopes would pass for a lack of curvature.
            extra = _levelled((motion.surplus * along).sum((1, 2)), SETTINGS.reach / 4)
        plain = prior.base.log_prob(points[..., :width])
        exact = exact + (plain if prior.skew is None else prior.log_prob(points[..., :width]))
        weights = (model := model + plain).softmax(1)
        ratio = exact.logsumexp(1) - model.logsumexp(1)
        if self.first is not None:  # on few draws it would be noise, and goes back to what it was
            first, effective = self.first
            trust = (
                (1 / weights.square().sum(1) - 1) / (SETTINGS.fewest_effective * effective)
            ).clamp(max=1)
            ratio = first + trust * (ratio - first)
        return exact, model, ratio + extra


def _levelled(gain: Tensor, reach: float) -> Tensor:
    return reach * (gain / reach).tanh()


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
    bank = Bank(points, found["density"], exact - log_proposal, model - log_proposal)
    _, model, ratio = bank.weigh(prior, shared[None])
    return replace(bank, first=(ratio, 1 / model.softmax(1).square().sum(1)))


def with_motion(joint: Joint, bank: Bank, prior: Density, local: Local, shared: Tensor) -> Bank:
    """One more solve of the bank for each thin axis, and each shared value that is no shift."""
    size, count, units, whole = joint.size, len(shared), len(local.point), prior.base.merged()
    axes, spread = padded(whole.whitener[:, 0], size), local.root @ local.root.mT
    left = axes @ spread @ axes.mT
    learned = 1 - left.diagonal(0, 1, 2)
    thin = (learned.square().mean(0).sqrt() < SETTINGS.thin).nonzero()[:, 0]
    along = spread @ axes[:, thin].mT @ torch.linalg.inv(left[:, thin][:, :, thin])
    following, shifts = ridges(local.fisher, local.root, joint.may_shift)
    tangent = torch.cat([following, along], 2)
    of_shared = torch.eye(count, count + len(thin), dtype=tangent.dtype)
    way = torch.cat([tangent, of_shared.expand(units, -1, -1)], 1)
    pushed = local.fisher @ way
    bend, pull = way.mT @ pushed, (local.gradient[:, None] @ way)[:, 0]
    curvature = bend.diagonal(0, 1, 2)
    steps = 0.3 / (curvature.sum(0).abs() / len(joint.labels)).sqrt()  # of a standard error
    steps = (steps * way.abs().amax((0, 1))).clamp(2e-4, 0.03) / way.abs().amax((0, 1))
    moved = [
        bank.density
        if index < count and shifts[index]
        else joint.log_density(bank.points + (tangent @ step)[:, None], shared + of_shared @ step)
        for index, step in enumerate(steps.diag())
    ]
    rise = (torch.stack([bank.density, *moved], 2)[..., 1:] - bank.density[..., None]) / steps
    exact = (rise - (pull - curvature * steps / 2)[:, None]).nan_to_num(0, 0, 0)
    model = (local.point[:, None] - bank.points) @ pushed[:, :size]
    surplus = bank.weigh(prior, shared[None])[0].softmax(1)[..., None] * (exact - model)
    slopes, pull = torch.stack([exact, model])[..., :count], pull[:, None] + model
    place = (bank.points - padded(whole.mean, size)) @ axes[:, thin].mT
    follows = learned[:, None, thin] < 2 * SETTINGS.thin
    surplus, pull, bend = (x[..., count:] for x in (surplus, pull, bend))
    return replace(bank, motion=Motion(tangent, slopes, surplus, pull, bend, thin, place, follows))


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
