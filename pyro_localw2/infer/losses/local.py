"""The local squared Wasserstein-2 loss, and its Kullback-Leibler sibling, for Pyro's ``SVI``."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...model.run import Simulation
from ...model.study import Study
from ...population.networks import Network
from ...population.population import Population
from ...settings import SETTINGS
from ...transport.debiased import debiased_w2, kernel_kl
from ...transport.neighbourhoods import check_radius
from ...transport.published import Transport, local_w2
from ...transport.views import Paths, Projections, SortedIncrements, TimeSlices, View
from ..notices import Notices
from .arms import ArmsLoss, arms_among
from .checks import check_noise
from .matching import Matching
from .noise import Noise
from .objective import Distance, LossState, Measure, Pilots, SimulationLoss
from .watch import Watch

_PILOT_VALUES = 4_000_000


class _LocalLoss(SimulationLoss):
    """A divergence between residuals, summed over views, in random neighbourhoods."""

    simulations, has_potential = 2, True
    _divergence: ClassVar[Any]

    def __init__(
        self,
        *,
        context: Tensor | None = None,
        times: Tensor | None = None,
        plate: str | None = None,
        radius: float | None = None,
        views: Sequence[View] | None = None,
        num_particles: int = 1,
        prior_weight: float = 0.0,
        compiled: bool = True,
    ) -> None:
        super().__init__(
            context=context,
            times=times,
            plate=plate,
            num_particles=num_particles,
            prior_weight=prior_weight,
        )
        if radius is not None:
            check_radius(None, radius)
        if views is not None and not (views and all(map(callable, views))):
            raise ValueError(f"views={views!r} must be a list of views, such as [Paths()].")
        self.radius, self.views, self.finds_design = radius, views, radius is None
        self.compiled = compiled

    def evaluate(self, state: LossState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Distance:
        if not (arms := arms_among(args)):
            return super().evaluate(state, args, kwargs)
        known = [x.summaries or x.latest[0][0] for x in state.arms]
        if [*map(id, known)] != [*map(id, arms)]:
            state.arms = []
        return ArmsLoss(arms, self).evaluate(state, args, kwargs)

    def measure(
        self, study: Study, pilots: Pilots, earlier: Measure | None, notices: Notices
    ) -> Measure:
        pooled = SETTINGS.pooled_from <= len(study) < study.total and len(study.times) == 1
        known = earlier if isinstance(earlier, Matching) else None
        if known and pooled and known.study.mask.shape == study.mask.shape:
            known.adopt(study)
            return known
        if self.radius is not None and not known:
            check_radius(study.context, self.radius)
        affordable = max(4, _PILOT_VALUES // study.mask.numel())
        count = min(SETTINGS.pilots // (2 if known else 1), affordable)
        simulation = (known and _shared_pilots(study, pilots)) or pilots(count)
        if not known and torch.is_grad_enabled():
            check_noise(study, simulation.runs)
        views = self._default_views(simulation) if self.views is None else self.views
        steps = known.steps if known else 0
        return Matching(
            study, simulation, views, self._divergence, self.radius, pooled, notices, steps
        )

    @abstractmethod
    def _default_views(self, simulation: Simulation) -> list[View]: ...


def _shared_pilots(study: Study, pilots: Pilots) -> Simulation | None:
    """Where many snapshots have each design, one simulation gives each of them many pilots."""
    if study.mask.shape[1] > 1 or study.design is None or study.last is not None:
        return None
    key = study.design.double() @ torch.linspace(1, 2, study.design.shape[1]).double().sqrt()
    _, groups, counts = key.unique(return_inverse=True, return_counts=True)
    if len(counts) * 2 * SETTINGS.pilots > len(study):
        return None
    places = (torch.rand(SETTINGS.pilots, len(study)) * counts[groups]).long()
    rows = groups.argsort()[(counts.cumsum(0) - counts)[groups] + places]
    rows = torch.where(counts[groups] < SETTINGS.pilots, torch.randint_like(rows, len(study)), rows)
    one = pilots(1)
    return Simulation(one.values[0, rows], one.failed[0, rows], None, one.runs)


class LocalW2Loss(_LocalLoss):
    """The squared Wasserstein-2 distance between data and simulation, among similar subjects.

    Each step simulates every subject twice, as ``a`` and ``b``, turns all trajectories into
    residuals, and sums ``(W(data, a) + W(data, b) - W(a, b)) / 2`` over views, in random
    neighbourhoods. The value is in units of the simulation's own variance, and is noisy.

    Args:
        context: ``(N, S)``, what "local" means. By default it is the subjects' designs: those
            in `Trajectories`, and each of the model's tensors that changes only their simulations.
        times: ``(T,)`` or ``(N, T)``, for such a model.
        plate: The name of the subject plate. By default the guide's, or the outermost one.
        radius: Make neighbourhoods of this radius in the context, in place of nearest neighbours.
        views: By default `TimeSlices`, `Paths` and `Projections`. For stochastic dynamics,
            `SortedIncrements` take the place of the paths.
        num_particles: The number of pairs of simulations in a step.
        prior_weight: Pull the shared sites and the population towards their priors, about as
            strongly as this many subjects would.
        compiled: False calls the model in every step, where native code would stand in for it.
    """

    _divergence = staticmethod(debiased_w2)

    def _evaluate_alone(
        self, state: LossState, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Distance:
        distance = self.evaluate(state, args, kwargs)
        # The noise's own score would replace the prior's pull on it too.
        state.watch = state.watch or Watch(noise=Noise([]) if self.prior_weight else None)
        if torch.is_grad_enabled():
            state.watch.see(state, distance)
        return distance

    def _backward(self, value: Tensor, state: LossState) -> None:
        for gate, part in zip(state.gates, state.parts, strict=True):
            gate.whitens = self.whitens(part.population)
        state.watch.backward(value, state, self.retain_graph)

    def whitens(self, population: Population) -> bool:
        return type(self) is LocalW2Loss and isinstance(population.generator, Network)

    @staticmethod
    def published(
        radius: float,
        *,
        transport: Transport = "exact",
        context: Tensor | None = None,
        times: Tensor | None = None,
        plate: str | None = None,
        num_particles: int = 1,
        prior_weight: float = 0.0,
    ) -> SimulationLoss:
        """Exactly the loss of Xia et al.: `local_w2` on one simulation, in the data's units.

        ``radius`` and ``transport`` are as for `local_w2`, and the rest as for `LocalW2Loss`.
        """
        return _PublishedLoss(
            radius,
            transport,
            context=context,
            times=times,
            plate=plate,
            num_particles=num_particles,
            prior_weight=prior_weight,
        )

    def _default_views(self, simulation: Simulation) -> list[View]:
        if not simulation.runs[0].stochastic:
            paths = Paths()
            return [TimeSlices(), paths, Projections(paths)]
        # A noise-driven path is mostly chance, and its increments say more of the parameters.
        steps = SortedIncrements()
        return [
            TimeSlices(weight=0.25),
            Projections(Paths(reach=8.0), weight=0.25),
            steps,
            Projections(steps),
        ]


class LocalKLLoss(_LocalLoss):
    """``KL(simulation || data)`` from kernel densities, with the arguments of `LocalW2Loss`.

    Where the model cannot reach all the data, the Wasserstein fit projects the rest onto what it
    can reach, while this one keeps only the reachable part. It suits paths of few dimensions.
    """

    _divergence = staticmethod(kernel_kl)

    def _default_views(self, simulation: Simulation) -> list[View]:
        return [Paths(whitening=0.0, reach=torch.inf, neighbours=256)]


class _PublishedLoss(SimulationLoss):
    def __init__(self, radius: float, transport: Transport, **options: Any) -> None:
        super().__init__(**options)
        check_radius(None, radius)
        self.radius, self.transport = radius, transport

    def measure(
        self, study: Study, pilots: Pilots, earlier: Measure | None, notices: Notices
    ) -> Measure:
        if study.times.shape[-1] > 1:
            raise ValueError(
                f"The published loss needs all observed sites on one time grid, which "
                f"{[site.name for site in study.sites]} are not. Use LocalW2Loss()."
            )
        if earlier is None:
            check_radius(study.context, self.radius)
        return partial(self._distance, study)

    def _distance(self, study: Study, simulation: Simulation) -> Distance:
        context = None if study.context is None else study.context.to(study.observed.device)
        values = local_w2(
            study.observed,
            simulation.recorded(study),
            context,
            self.radius,
            times=study.times[..., 0].squeeze(0) if study.has_times else None,
            mask=study.mask,
            transport=self.transport,
        )
        return Distance(torch.mean(values))
