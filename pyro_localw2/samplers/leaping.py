"""Annealed leap points (Tawn, Moores, Queniat and Roberts, arXiv 2112.12908).

A chain is a ladder of replicas at ever colder levels, where each mode is nearly Gaussian and a
leap between modes is accepted. A replica is a mode and a point in that mode's own frame, so an
exchange between levels keeps its place in the mode. The modes' weights at each level are
rebalanced to those of the target (arXiv 2512.17977). Only the target's level gives draws.
"""

import math
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from .chains import Chains
from .density import Density, accepted, squared
from .frame import Frame
from .mixtures import broad, log_broad
from .peaks import MOST_PEAKS, Peaks, find_peaks
from .warmup import ACCEPTANCE, Pilot, hamiltonian, run_pilot

_COOLING, _COLDEST = 4.0, 64.0
"""Between levels, and at most. Skew fades as ``d / coldness``, while rounding errors grow."""
_PILOTS, _PILOT_STEPS = 4, 30
"""For each mode, and their fewest steps. They start in Laplace's frame, and only correct it."""
_WEIGHED = 128
"""Draws that estimate each mode's mass at each level. Their error costs only speed."""
_LEAPS = 3
"""Proposed for one draw. They need no gradient, and are solved in one call."""
_EVEN = 0.2
"""The share of leaps that choose among the modes evenly, in case a mass was misjudged."""
_EASY, _SELDOM = 0.7, 8
"""Where this share of leaps is accepted, only one draw in so many needs a move by gradients."""
_FEW_SWITCHES = 25
"""With fewer changes of mode, a weight's standard error can exceed 0.1."""


class Ladder:
    """The target of each level and mode, in frames ``(B, levels, M, ...)`` of their own."""

    def __init__(self, density: Density, peaks: Peaks, coldness: Tensor) -> None:
        self.density, self.peaks, self.coldness = density, peaks, coldness
        self.rows = torch.arange(len(peaks.point))[:, None]
        self.whitener = torch.linalg.inv(peaks.root)
        self.centre = peaks.point[:, None].repeat(1, len(coldness), 1, 1)
        self.root = peaks.root[:, None] / coldness.sqrt()[:, None, None, None]
        self.log_weight = torch.zeros_like(self.centre[..., 0])

    def shares(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``(B, K, M)``: the log of each mode's share of points ``x``, and Laplace's gradients."""
        white = (x[:, None] - self.peaks.point[:, :, None]) @ self.whitener
        heights = self.peaks.value.masked_fill(self.peaks.log_mass.isinf(), -math.inf)
        shares = (heights[..., None] - squared(white) / 2).log_softmax(1)
        return shares.mT, -(white @ self.whitener).transpose(1, 2)

    def frames(self, level: Tensor, mode: Tensor) -> tuple[Tensor, Tensor]:
        return self.centre[self.rows, level, mode], self.root[self.rows, level, mode]

    def place(self, level: Tensor, mode: Tensor, u: Tensor) -> Tensor:
        centre, root = self.frames(level, mode)
        return centre + (root @ u[..., None])[..., 0]

    def target(self, level: Tensor, mode: Tensor) -> Density:
        """Of ``(B, K, d)`` points in the frames of these ``(K,)`` levels and ``(B, K)`` modes."""
        centre, root = self.frames(level, mode)
        top, weight = self.peaks.value.gather(1, mode), self.log_weight[self.rows, level, mode]
        cold = self.coldness[level] - 1

        def tempered(value: Tensor, shares: Tensor) -> Tensor:
            # Cooling draws a point towards its peak's height from above too, or it could stick.
            membership = shares.gather(2, mode[..., None])[..., 0]
            return value - (cold * (value - top).abs()).nan_to_num(0.0) + membership + weight

        def log_prob(u: Tensor) -> Tensor:
            x = centre + (root @ u[..., None])[..., 0]
            return tempered(self.density.value(x), self.shares(x)[0])

        def with_gradient(u: Tensor) -> tuple[Tensor, Tensor]:
            x, value, gradient = self.density.at(centre + (root @ u[..., None])[..., 0])
            shares, slopes = self.shares(x)
            membership = torch.nn.functional.one_hot(mode, shares.shape[2]) - shares.exp()
            gradient = gradient * (1 + cold * (top - value).sign())[..., None]
            gradient = gradient + (membership[:, :, None] @ slopes)[:, :, 0]
            return tempered(value, shares), (gradient[:, :, None] @ root)[:, :, 0]

        return Density(log_prob, with_gradient)


class LeapChains(Chains):
    """``state`` holds the target's level, and ``mode``, ``u`` and ``value`` all, level by level."""

    def tune(self, pilot: Pilot, steps: int) -> Iterator[None]:
        if not self.frame.dense:
            raise ValueError(
                f"LeapPoint needs each mode's Hessian, which is too large in "
                f"{self.start.shape[2]} dimensions. Use UnderdampedLangevin."
            )
        starts = torch.cat([self.state.point, self.frame.locate(self.scouts)], 1)
        (peaks, elsewhere), size = find_peaks(self.density, starts), starts.shape[2]
        self.modes, self.chains = peaks.point.shape[1], self.state.point.shape[1]
        coldest = min(2 * size, _COLDEST) if self.modes > 1 else 1
        self.levels = 1 + math.ceil(math.log(coldest, _COOLING))
        self.ladder = Ladder(self.density, peaks, _COOLING ** torch.arange(self.levels).double())
        if self.modes > 1 or elsewhere[:, : self.chains].any():
            pilot = yield from self._learn_modes(max(steps // 2, _PILOT_STEPS))
        else:  # the pilots know this mode better than its peak does, which may be a funnel's neck
            self.ladder.centre.zero_()
            self.ladder.root.copy_(torch.eye(size))
        self.spread = pilot.spread.view(-1, self.modes).amax(1, keepdim=True)
        self.step = pilot.step.view(-1, 1, self.modes).repeat(1, self.levels, 1)
        self._rebalance()
        self.mode = self._modes(self.levels * self.chains)
        ends = pilot.state.point.reshape(len(starts), self.modes, -1, size)
        self.u = ends[self.ladder.rows, self.mode, torch.arange(len(self.level)) % ends.shape[2]]
        self.value = self.ladder.target(self.level, self.mode).value(self.u)
        self.every = 1
        for length in (steps // 8, steps // 4):
            self._forget()
            for index in range(length):
                self.advance(gain=1 / math.sqrt(1 + index))
                yield
            self.every = _SELDOM if self.leaps.quantile(0.1) > _EASY * self.draws else 1
        self._forget()

    @property
    def level(self) -> Tensor:
        return torch.arange(self.levels).repeat_interleave(self.chains)

    @property
    def point(self) -> Tensor:
        some = slice(self.chains)
        points = self.ladder.place(self.level[some], self.mode[:, some], self.u[:, some])
        return self.frame.place(points)

    def keep(self, index: Tensor) -> None:
        kept = (self.chains * torch.arange(self.levels)[:, None] + index).flatten()
        self.mode, self.u, self.value = (x[:, kept] for x in (self.mode, self.u, self.value))
        self.chains = len(index)

    def advance(self, gain: float = 0.0) -> Tensor:
        before = self.mode[:, : self.chains]
        diverged = torch.zeros_like(before, dtype=torch.bool)
        if self.draws % self.every == 0:
            # Among several modes, a move may end harmlessly at the border of another.
            diverged = (self._move(gain)[:, : self.chains] == 0) & (self.modes == 1)
        self._leap()
        if self.modes > 1:
            self._teleport()
            self._exchange(0)
            self._exchange(1)
            self._relabel()
        self.switches += (self.mode[:, : self.chains] != before).sum(1)
        self.visits += torch.nn.functional.one_hot(before, self.modes).double().mean(1)
        self.draws += 1
        return diverged

    def diagnostics(self) -> dict[str, Any]:
        worst, draws = int(self.masses[:, 0].argmin()), max(self.draws, 1)
        return {
            "modes": self.modes,
            "mode weights": (self.visits[worst] / draws).tolist(),
            "mode changes": int(self.switches[worst]),
            "acceptance rate": float(self.leaps.min()) / draws,
        }

    def doubts(self) -> list[str]:
        doubts = []
        if self.modes == MOST_PEAKS:
            doubts.append(
                f"LeapPoint leaps between {MOST_PEAKS} modes, and there may be more, whose weight "
                "is then missing. If each subject has several, sample them with individuals."
            )
        if ((self.masses.amax(1) < 0.9) & (self.switches < _FEW_SWITCHES)).any():
            doubts.append(
                f"LeapPoint changed mode under {_FEW_SWITCHES} times, so the modes' weights are "
                "rough. Take more draws."
            )
        return doubts

    def _forget(self) -> None:
        self.visits, self.draws = torch.zeros_like(self.odds), 0
        self.leaps, self.switches = (torch.zeros_like(self.odds[:, 0]) for _ in range(2))

    def _learn_modes(self, steps: int) -> Generator[None, None, Pilot]:
        """Give the target's level each mode's frame, by pilots that are kept within it."""
        ladder, (count, modes, size) = self.ladder, self.ladder.peaks.point.shape
        mode = torch.arange(modes).repeat_interleave(_PILOTS).expand(count, -1)
        real = ladder.peaks.log_mass.isfinite().gather(1, mode)
        target = ladder.target(0 * mode[0], mode * real)

        def with_gradient(u: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = target.with_gradient(u.reshape(count, -1, size))
            return value.reshape(u.shape[:2]), gradient.reshape(u.shape)

        start = ladder.centre.new_zeros(count * modes, _PILOTS, size)
        unit = Frame.of_scales(start[:, :1], start[:, :1] + 1)
        by_mode = Density(lambda u: with_gradient(u)[0], with_gradient)
        pilot = yield from run_pilot(by_mode, start, steps, unit)
        laplace = Frame(ladder.peaks.point.view(-1, 1, size), ladder.peaks.root.flatten(0, 1))
        learned = laplace.then(pilot.frame)
        ladder.centre[:, 0] = learned.centre.view(count, modes, size)
        ladder.root[:, 0] = learned.root.view(count, modes, size, size)
        return pilot

    def _rebalance(self) -> None:
        """Weigh each mode at each level, and give every level the target's weights."""
        ladder, masses = self.ladder, []
        ladder.log_weight[:, 0] = torch.linalg.slogdet(ladder.root[:, 0]).logabsdet
        for level, mode in torch.cartesian_prod(*map(torch.arange, (self.levels, self.modes))):
            u, log_proposal = self._proposals(_WEIGHED if self.modes > 1 else 1)
            target = ladder.target(level[None], mode.expand(u.shape[:2]))
            masses.append((target.value(u) - log_proposal).logsumexp(1).clamp(min=-1e30))
        mass = torch.stack(masses, 1).view(-1, self.levels, self.modes)
        real = ladder.peaks.log_mass.isfinite()
        ladder.log_weight[:, 1:] = (mass[:, :1] - mass[:, 1:]).masked_fill(~real[:, None], 0)
        self.masses = mass[:, 0].masked_fill(~real, -math.inf).softmax(1)
        self.odds = self.masses.lerp(real.double() / real.sum(1, keepdim=True), _EVEN)

    def _proposals(self, count: int) -> tuple[Tensor, Tensor]:
        u = broad((len(self.ladder.centre), count, self.ladder.centre.shape[3]))
        return u, log_broad(u)

    def _move(self, gain: float) -> Tensor:
        target = self.ladder.target(self.level, self.mode)
        slots = self.ladder.rows, self.level, self.mode
        state, chance = hamiltonian(target, target.at(self.u), self.step[slots], self.spread)
        self.u, self.value = state.point, state.value
        if gain:
            change = torch.zeros_like(self.step).index_put(slots, chance - ACCEPTANCE, True)
            self.step = self.step * (gain * change / math.sqrt(self.chains)).exp()
        return chance

    def _leap(self) -> None:
        """To fresh points of any mode, at every level."""
        mode = self._modes(_LEAPS * len(self.level))
        u, log_proposal = self._proposals(mode.shape[1])
        value = self.ladder.target(self.level.repeat(_LEAPS), mode).value(u)
        weight = value - log_proposal - self.odds.log().gather(1, mode)
        current = self.value - log_broad(self.u) - self.odds.log().gather(1, self.mode)
        leaps = zip(*(x.chunk(_LEAPS, 1) for x in (mode, u, value, weight)), strict=True)
        for *new, proposed in leaps:
            take, chance = accepted(proposed - current)
            self._take(take, *new)
            current = torch.where(take, proposed, current)
            self.leaps += chance[:, : self.chains].mean(1) / _LEAPS

    def _teleport(self) -> None:
        """To the same place in another mode, which serves where the modes have one shape."""
        mode, odds = self._modes(len(self.level)), self.odds.log()
        value = self.ladder.target(self.level, mode).value(self.u)
        gain = value - self.value + odds.gather(1, self.mode) - odds.gather(1, mode)
        self._take(accepted(gain)[0], mode, self.u, value)

    def _exchange(self, parity: int) -> None:
        if self.levels < 2 + parity:
            return
        level, replica = self.level, torch.arange(len(self.level))
        partner = replica + torch.where(level % 2 == parity, self.chains, -self.chains)
        partner = torch.where((partner >= 0) & (partner < len(replica)), partner, replica)
        mode, u = self.mode[:, partner], self.u[:, partner]
        value = self.ladder.target(level, mode).value(u)
        gain = value - self.value
        self._take(
            accepted(gain + gain[:, partner])[0][:, replica.minimum(partner)], mode, u, value
        )

    def _relabel(self) -> None:
        """Draw the mode of each point of the target afresh, so that it can walk between modes."""
        ladder, some = self.ladder, slice(self.chains)
        level, old = self.level[some], self.mode[:, some]
        x = ladder.place(level, old, self.u[:, some])
        shares = ladder.shares(x)[0]
        mode = (shares - torch.empty_like(shares).exponential_().log()).argmax(2)
        centre, root = ladder.frames(level, mode)
        terms = shares + ladder.log_weight[:, :1]
        gain = (terms.gather(2, mode[..., None]) - terms.gather(2, old[..., None]))[..., 0]
        self.mode = torch.cat([mode, self.mode[:, self.chains :]], 1)
        u = torch.linalg.solve(root, (x - centre)[..., None])[..., 0]
        self.u = torch.cat([u, self.u[:, self.chains :]], 1)
        self.value = torch.cat([self.value[:, some] + gain, self.value[:, self.chains :]], 1)

    def _modes(self, count: int) -> Tensor:
        return self.odds.multinomial(count, replacement=True)

    def _take(self, take: Tensor, mode: Tensor, u: Tensor, value: Tensor) -> None:
        self.mode, self.value = mode.where(take, self.mode), value.where(take, self.value)
        self.u = u.where(take[..., None], self.u)
