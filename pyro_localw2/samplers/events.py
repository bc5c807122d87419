"""Samplers that move in straight lines, and turn at random events.

Event times come from thinning under the grid envelope of Andral and Kamatani (arXiv 2408.03682).
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .chains import Chains, require_smooth
from .density import State
from .warmup import Pilot

_SEGMENTS = 4
"""Of the grid. With fewer, differences say too little of the tangents."""
_LONGEST = 2.0
"""Of the horizon, in SDs of the frame, so that no grid steps over the bulk of the density."""
_GROW, _SHRINK = 1.1, 1.04
"""Of the horizon, when it is reached with no event, and when a proposal is rejected."""
_CAUTION, _RECOVERY = 0.8, 1.0005
"""Of the longest horizon, at a violation and at each grid. Violations settle below 1 in 400."""
_CROSSING = 1.8
"""The time between draws, in SDs. Much more, and each lands opposite to the one before."""
_MOST_EVENTS = 48
"""Between two draws, on average. Beyond it the draws are more alike, and no less exact."""
_AT_WALL = 1e-3
"""A chain this near to where the density ends, in SDs, turns back."""
_MOST_GRIDS = 20_000
"""For one draw."""
_MANY_VIOLATIONS = 0.02
"""Of the events. More of them could show as a bias."""


def envelope(signed: Tensor) -> Tensor:
    """A bound on the sum of positive parts in each segment, from ``(..., grid, terms)`` values.

    It is the highest of a segment's ends and the point at which their tangents meet. A tangent is
    the secant of the next segment, which lies above a concave rate as a true one does.
    """
    rise = signed.diff(dim=-2)
    ends = 2 * rise[..., [0, -1], :] - rise[..., [1, -2], :]
    left = torch.cat([ends[..., :1, :], rise[..., :-1, :]], -2)
    right = torch.cat([rise[..., 1:, :], ends[..., 1:, :]], -2)
    meet = ((rise - right) / (left - right)).nan_to_num(0.0).clamp(0, 1)
    top = signed[..., :-1, :] + (left * meet).maximum(rise).clamp(min=0)
    # Neither bound holds where the curvature changes sign.
    return (top + (left - 2 * rise + right).abs() / 4).clamp(min=0).sum(-1)


class EventChains(Chains):
    """A draw is the path at an even time. Subclasses say how the velocity turns."""

    def fresh(self) -> Tensor:
        """Velocities at equilibrium. Each coordinate moves at about one SD in a unit of time."""
        point = self.state.point
        return normalize(torch.randn_like(point), dim=2) * math.sqrt(point.shape[2])

    def signed(self, gradient: Tensor, velocity: Tensor) -> Tensor:
        """Terms along a last axis, whose positive parts add up to the rate of events."""
        return -(gradient * velocity).sum(-1, keepdim=True)

    def turned(self, gradient: Tensor) -> Tensor:
        raise NotImplementedError

    def tune(self, pilot: Pilot, steps: int) -> Iterator[None]:
        require_smooth(self.density, pilot)
        self.velocity, self.spread, self.counts = self.fresh(), pilot.spread, Counter[str]()
        terms = self.signed(self.state.gradient, self.velocity)
        rate = terms.abs().sum(2).mean(1, keepdim=True) / 2
        self.duration = (_MOST_EVENTS / rate).minimum(_CROSSING * pilot.spread)
        self.ceiling = torch.full_like(self.state.value, _LONGEST)
        self.horizon = (2 / rate).minimum(self.ceiling)
        for _ in range(steps // 8):  # only the horizon is left to learn, and it never stops
            self.advance()
            yield
        self.counts.clear()

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        kept = (x[:, index] for x in (self.velocity, self.horizon, self.ceiling))
        self.velocity, self.horizon, self.ceiling = kept

    def advance(self) -> Tensor:
        left = self.duration.expand_as(self.horizon)
        room = torch.full_like(left, math.inf)
        for _ in range(_MOST_GRIDS):
            if not (left > 0).any():
                return torch.zeros_like(left, dtype=torch.bool)
            left, room = self._cross(left, room)
        raise RuntimeError(
            f"One draw took {_MOST_GRIDS} grids: the density has a spike or a funnel in which "
            "events come without end. Use a non-centred model, or MetricLangevin."
        )

    def _cross(self, left: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        """Lay one grid, and go to its first event or its end. ``room`` is the way to a wall."""
        start, velocity, reach = self.state, self.velocity, self.horizon.minimum(left).minimum(room)
        times = reach[..., None] * torch.arange(1, _SEGMENTS + 1) / _SEGMENTS
        points = start.point[:, :, None] + times[..., None] * velocity[:, :, None]
        grid = self.density.at(points.flatten(1, 2))
        grid = State(*(x.unflatten(1, (-1, _SEGMENTS)) for x in grid))
        gradients = torch.cat([start.gradient[:, :, None], grid.gradient], 2)
        bound = envelope(self.signed(gradients, velocity[:, :, None]))
        clear = (grid.value + bound).isfinite().cumprod(2).sum(2)
        blocked, moving = clear < _SEGMENTS, left > 0
        time, ended, turned = self._thin(bound.nan_to_num(0, 0, 0), reach, moving & ~blocked)
        self.state = State(*(x[:, :, -1] for x in grid)).where(ended, self.state)
        if blocked.any():
            room = torch.where(blocked, reach * clear.clamp(min=1) / _SEGMENTS, room)
            wall = blocked & moving & (room < _AT_WALL)
            self.velocity = torch.where(wall[..., None], -self.velocity, self.velocity)
            turned = turned | wall
        self.ceiling = (self.ceiling * _RECOVERY).clamp(max=_LONGEST)
        grown = torch.where(ended & (reach == self.horizon), self.horizon * _GROW, self.horizon)
        self.horizon = grown.minimum(self.ceiling)
        return left - torch.where(ended, reach, time), room.masked_fill(turned, math.inf)

    def _thin(self, bound: Tensor, reach: Tensor, pending: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How far each chain went, whether it may go on to the grid's end, and whether it turned.

        A chain that is left after a rejection gets a new grid, which a Poisson process allows.
        """
        origin, width, everyone = self.state.point, reach / _SEGMENTS, int(pending.sum())
        cumulative = (bound * width[..., None]).cumsum(2)
        mass, gone = torch.zeros_like(reach), torch.zeros_like(reach)
        ended = turned = torch.zeros_like(pending)
        for attempt in range(_SEGMENTS):
            mass = mass + torch.empty_like(mass).exponential_()
            beyond = mass >= cumulative[..., -1]
            ended, pending = ended | (pending & beyond), pending & ~beyond
            if not pending.any():
                break
            segment = (cumulative <= mass[..., None]).sum(2, keepdim=True).clamp(max=_SEGMENTS - 1)
            height, above = (x.gather(2, segment)[..., 0] for x in (bound, cumulative))
            time = torch.where(
                pending, (segment[..., 0] + 1) * width - (above - mass) / height, 0.0
            )
            proposed = self.density.at(origin + time[..., None] * self.velocity)
            ratio = self.signed(proposed.gradient, self.velocity).clamp(min=0).sum(2) / height
            violated = pending & ((ratio > 1.001) | proposed.value.isinf())
            sound = pending & ~violated
            event = sound & (torch.rand_like(ratio) < ratio)
            self.state, gone = proposed.where(sound, self.state), torch.where(sound, time, gone)
            if event.any():
                after = self.turned(proposed.gradient)
                self.velocity = torch.where(event[..., None], after, self.velocity)
            if violated.any():
                self.horizon = torch.where(violated, reach / 2, self.horizon)
                self.ceiling = torch.where(violated, self.ceiling * _CAUTION, self.ceiling)
            for name, which in ("proposals", pending), ("events", event), ("violations", violated):
                self.counts[name] += int(which.sum())
            pending, turned = sound & ~event, turned | event
            self.horizon = torch.where(
                pending, self.horizon / _SHRINK ** (2**attempt), self.horizon
            )
            if 2 * int(pending.sum()) <= everyone:  # the few must not keep the many waiting
                break
        return gone, ended, turned

    def diagnostics(self) -> dict[str, Any]:
        counts = self.counts
        return {
            "events": counts["events"],
            "acceptance rate": counts["events"] / max(counts["proposals"], 1),
            "violations": counts["violations"],
        }

    def doubts(self) -> list[str]:
        violations, events = self.counts["violations"], self.counts["events"]
        if violations <= max(5, _MANY_VIOLATIONS * events):
            return super().doubts()
        return [
            *super().doubts(),
            f"The rate exceeded its envelope {violations} times in {events} events, so the draws "
            "may be biased. The density is rough: use MetricLangevin, which tests every move.",
        ]


class BouncyChains(EventChains):
    """Reflect off the gradient (Bouchard-Côté, Vollmer and Doucet, JASA 113, 2018)."""

    def advance(self) -> Tensor:
        # Without refreshment, a chain on a Gaussian would never come nearer to its centre.
        due = torch.rand_like(self.horizon) < self.duration / (_CROSSING * self.spread)
        self.velocity = torch.where(due[..., None], self.fresh(), self.velocity)
        return super().advance()

    def turned(self, gradient: Tensor) -> Tensor:
        normal = normalize(gradient, dim=2, eps=1e-300)
        return self.velocity - 2 * (self.velocity * normal).sum(2, keepdim=True) * normal


class ZigZagChains(EventChains):
    """Reverse one coordinate (Bierkens, Fearnhead and Roberts, Ann. Statist. 47, 2019)."""

    def fresh(self) -> Tensor:
        return torch.randint_like(self.state.point, 2) * 2 - 1

    def signed(self, gradient: Tensor, velocity: Tensor) -> Tensor:
        return -gradient * velocity

    def turned(self, gradient: Tensor) -> Tensor:
        rates = self.signed(gradient, self.velocity).clamp(min=0)
        first = (rates / torch.empty_like(rates).exponential_()).argmax(2, keepdim=True)
        return self.velocity.scatter(2, first, -self.velocity.gather(2, first))


class ForwardChains(EventChains):
    """Redraw the speed along the gradient (Michel, Durmus and Sénécal, JCGS 29, 2020)."""

    def turned(self, gradient: Tensor) -> Tensor:
        if (size := gradient.shape[2]) == 1:
            return -self.velocity
        normal, luck = normalize(gradient, dim=2, eps=1e-300), torch.rand_like(gradient[..., :2])
        # The direction across is redrawn once in a few crossings, or the path keeps to a plane.
        across = torch.where(luck[..., :1] < 0.5 / math.sqrt(size), self.fresh(), self.velocity)
        across = normalize(across - (across * normal).sum(2, keepdim=True) * normal, dim=2)
        sine = luck[..., 1:] ** (1 / (size - 1))
        return math.sqrt(size) * ((1 - sine**2).sqrt() * normal + sine * across)
