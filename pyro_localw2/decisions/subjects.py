"""A subject of a fit as a function of standard Normal coordinates, for importance sampling."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .._process import seeded
from ..analysis.running import Fitted
from ..analysis.scenarios import Cohort, as_cohort, outcomes_of
from ..data import Trajectories
from ..data.clocks import last_measured
from ..likelihood.filters.filtering import Filter
from ..likelihood.filters.sensing import Sensor
from ..likelihood.joint import Joint
from ..likelihood.modes import Patches, distinct, search
from ..likelihood.parameters import Parameters
from ..likelihood.posterior import draw_points, solutions, weighed
from ..model.run import Values
from ..population.gaussians import Gaussians, root_of
from . import paths
from .forecasting import present

_WAVES = 6
"""Of an SDE's noise that are steered, over all its Brownian motions. The rest is only drawn."""
_AT_ONCE = 4096
_SCOUTS, _CLIMBS, _REMOTE = 1024, 24, 35.0
"""Of the search for a subject's lesser modes, and the nats behind the best at which they matter."""
_APART = 5.0
"""SDs of a heavier mode within which the layers from that one cover another."""
UNSOLVED = -1e300
"""The margin of a subject that cannot be solved, and so counts as having the event."""


class Start(NamedTuple):
    """A Gaussian in a `Subject`'s coordinates, with its share of the posterior."""

    centre: np.ndarray
    root: np.ndarray
    share: float


class Subject:
    """The coordinates are those of `Joint`, then an SDE's present state and slowest noise, and then
    one that picks a unit: a row of the design and a combination of classes.
    """

    def __init__(
        self, ahead: Fitted, past: Fitted | None, margin: Callable[[Cohort], Tensor]
    ) -> None:
        self.ahead, self.past, self.margin = ahead, past, margin
        learned, stochastic = ahead.fit.learned, ahead.bound.plain.stochastic
        others = {name: x for name, x in ahead.shared.items() if name not in learned.owned}
        self.joint = joint = (
            past.joint() if past else Joint.of(ahead.bound, learned.populations, others)
        )
        self.at, self.order = Parameters.fitted(joint), torch.arange(len(joint) * joint.classes)
        self.plan, self.noises, self.states = joint.runner.filter, 0, 0
        if stochastic:
            self.plan = self.plan or Filter.of(ahead.bound, ahead.shared, ahead.own)
            sde = Sensor(ahead.bound, ahead.shared, {}).posed[0]
            self.noises = self.plan.scheme(sde).noises
            self.states = sde.problem.size if past else 0
        self.waves = max(1, _WAVES // self.noises) if self.noises else 0
        picks = 1 if len(self.order) > 1 else 0
        self.size = max(1, joint.layout.size + self.states + self.waves * self.noises + picks)
        self.modes, self.solved = None, 0
        if past is not None and joint.layout.size:
            self.modes = solutions(self.at, np.arange(1))
        self.frame = self._frame()
        if picks:  # so that the margin falls along the coordinate that picks
            centres = np.zeros((len(self.order), self.size))
            centres[:, -1] = torch.special.ndtri((self.order + 0.5) / len(self.order))
            self.order = torch.tensor(self(centres, True)[0]).argsort()

    def starts(self) -> list[Start]:
        """The frame, and then the posterior's separate modes, from the heaviest.

        A mode that is negligible among all outcomes may still hold most of a rare one.
        """
        starts = [Start(np.zeros(self.size), np.eye(self.size), 1.0)]
        if self.modes is None:
            return starts
        lesser = search(self.at, np.arange(1), _SCOUTS, _CLIMBS)
        modes = _separate(distinct(Patches.joined(self.modes, lesser), _REMOTE))
        shares, size = torch.from_numpy(modes.log_mass).softmax(0).tolist(), modes.mean.shape[1]
        origin, whitener = self.frame.mean[0, 0].numpy(), self.frame.whitener[0, 0].numpy()
        for mean, spread, share in zip(modes.mean, modes.root, shares, strict=True):
            if share < 0.999:  # or else the frame is that mode's
                centre, root = np.zeros(self.size), np.eye(self.size)
                centre[:size] = whitener @ (mean - origin)
                root[:size, :size] = 1.1 * whitener @ spread
                starts.append(Start(centre, root, share))
        return starts

    def place(self, normal: np.ndarray) -> tuple[Tensor, Tensor]:
        """The points of `Joint`, and their units."""
        given, count = torch.from_numpy(normal), len(self.order)
        units = self.order[(torch.special.ndtr(given[:, -1]) * count).long().clamp(max=count - 1)]
        frame, own = of_units(self.frame, units), given[:, : self.joint.layout.size, None]
        return frame.mean[:, 0] + (frame.root[:, 0] @ own)[..., 0], units

    def __call__(self, normal: np.ndarray, steady: bool) -> tuple[np.ndarray, np.ndarray]:
        self.solved += len(normal)
        with seeded(0 if steady else None):
            parts = [
                self._evaluate(normal[i : i + _AT_ONCE], steady)
                for i in range(0, len(normal), _AT_ONCE)
            ]
        margin, log_density = (torch.cat(x).numpy() for x in zip(*parts, strict=True))
        return margin, log_density

    def _evaluate(self, normal: np.ndarray, steady: bool) -> tuple[Tensor, Tensor]:
        joint, (points, units) = self.joint, self.place(normal)
        rows, given = units // joint.classes, (units.numpy(), points[:, None].numpy())
        own, volume = joint.layout.values(points[None], given[0][None] % joint.classes)
        sensor = Sensor.of(self.ahead.bound.on(rows), self.ahead.shared, own, 1)
        if self.plan is None:
            run = sensor.bound.run(sensor.shared, sensor.own)
        else:
            noise = torch.from_numpy(normal[:, joint.layout.size :])
            run = sensor.run(self._paths(sensor, own, noise))
        cohort = as_cohort(self.ahead, outcomes_of(self.ahead, run), rows)
        if steady:
            cohort = replace(cohort, values=cohort.predictions)
        margin = torch.as_tensor(self.margin(cohort))
        if not margin.is_floating_point() or margin.numel() != len(rows):
            raise ValueError(
                f"margin returned {margin.dtype} of shape {tuple(margin.shape)}, and must return a "
                f"number for each of the {len(rows)} subjects that is negative at a failure, as in "
                "lambda cohort: 50 - cohort.predictions[:, -1, 0]."
            )
        density = torch.from_numpy(self.at.log_prob(*given))[:, 0] + math.log(joint.classes)
        density -= of_units(self.frame, units).log_prob(points[:, None])[:, 0]
        if self.past is None:
            for site in (run.nodes[name] for name in joint.layout.drawn):
                terms = run.by_subject(site, site["fn"].log_prob(site["value"]), 0)
                density += terms[0].sum(1).cpu()
            density += torch.as_tensor(volume).flatten().cpu()
        else:
            density += torch.from_numpy(joint.density(*given, self.at.shared))[:, 0]
        unsolved = cohort.failed.cpu() | margin.flatten().isnan().cpu()
        margin = margin.flatten().cpu().double().masked_fill(unsolved, UNSOLVED)
        return margin, density.nan_to_num(-math.inf, -math.inf, -math.inf)

    def _paths(self, sensor: Sensor, own: Values, normal: Tensor) -> Tensor:
        plan, sde = cast(Filter, self.plan), sensor.posed[0]
        initial = sde.problem.flat(sde.problem.initial.double(), sde.problem.size)
        if self.past is not None:
            now = last_measured(cast(Trajectories, self.past.bound.subjects.table))
            copies = {name: x.transpose(0, 1) for name, x in own.items()}
            mean, root = (x[:, 0, 0] for x in present(self.past, plan, copies, now[:, None]))
            initial = mean + (root @ normal[:, : self.states, None])[..., 0]
            sde = paths.resumed(sde, now.expand(len(initial)))
        modes = normal[:, self.states : self.states + self.waves * self.noises]
        return paths.simulated(
            plan, sde, initial, modes.reshape(len(modes), self.waves, self.noises)
        )

    def _frame(self) -> Gaussians:
        """The Gaussian of each unit whose standard coordinates these are."""
        if self.modes is None:
            return self.at.gaussians(self.order.numpy()).merged()
        (integral,) = weighed(self.at, self.modes, 2048)
        points = torch.from_numpy(draw_points(integral, 512)[0][0])
        root = root_of(torch.atleast_2d(points.T.cov()))
        return Gaussians.one(points.mean(0)[None], 1.1 * root[None])


def _separate(modes: Patches) -> Patches:
    """From the heaviest, whatever their classes. Each takes in the mass of those near it."""
    modes, kept = modes.take(np.argsort(-modes.log_mass)), list[int]()
    for index in np.flatnonzero(modes.log_mass > modes.log_mass[0] - _REMOTE):
        away = modes.mean[index] - modes.mean[kept]
        distances = np.linalg.norm(np.linalg.solve(modes.root[kept], away[..., None]), axis=(1, 2))
        if (distances > _APART).all():
            kept.append(int(index))
        else:
            nearest = kept[distances.argmin()]
            modes.log_mass[nearest] = np.logaddexp(*modes.log_mass[[nearest, index]])
    return modes.take(np.array(kept))


def of_units(base: Gaussians, units: Tensor) -> Gaussians:
    return Gaussians(
        *(x if len(x) == 1 else x[units] for x in (base.log_weight, base.mean, base.root))
    )
