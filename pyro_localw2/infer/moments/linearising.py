"""How the means of a study's features change with the population, from simulations alone.

With ``J`` that slope and ``g`` the data's gap from the simulations, both in units of the features'
sampling error, ``J'J`` is the information, and ``J'g`` leads to the best estimate that the features
allow. This is one step of the method of simulated moments.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor

from ..._process import aside, seeded
from ...compiler.operations import Untraceable
from ...data import Trajectories
from ...data.summaries import Summaries
from ...model.bound import BoundModel
from ...model.run import Draw, Run, Simulation, Source, Values
from ...model.study import Study
from ...population.learned import source_of
from ...population.moves import Scalar, has_modules, nudged, shared_scalars
from ...population.population import Population, Standard
from ..losses.chance import rerun_failed
from ..losses.workers import outcomes_on_workers, workers
from .features import Features
from .flat import Information
from .moves import Moves
from .published import Statistics
from .settings import SIMULATED

if TYPE_CHECKING:
    from ..native.replay import Recorded

_CHUNK, _HALVINGS = 4096, 6
_VALUES_AT_ONCE = 150_000


class Arm(NamedTuple):
    """A model bound to one study, or to the stand-ins of its ``summaries``."""

    bound: BoundModel
    study: Study
    data: Trajectories | None
    """What holds the covariates of a conditional population."""
    summaries: Summaries | None = None
    remote: bool = False
    """Whether joblib's workers simulate it."""


class Unreachable(ValueError):
    """Simulations cannot give standard errors here. The message ends a sentence."""


@dataclass(frozen=True)
class Linearised:
    moves: Moves
    information: Information
    root: Tensor
    """The Cholesky factor of the best estimate's covariance, ``inverse(information + I)``."""
    step: Tensor
    """From the fit to that estimate."""
    subjects: int

    def newton(self) -> tuple[Tensor, float]:
        """The step in the centres, shared values and variances alone, and its squared length."""
        count = len(self.moves.unknowns) + self.moves.varying
        precision = self.information.matrix + torch.eye(len(self.step))
        step = torch.linalg.solve(precision[:count, :count], (precision @ self.step)[:count])
        return step / step.abs().max().clamp(min=1), float(step @ precision[:count, :count] @ step)


@torch.no_grad()
@pyro.validation_enabled(False)
def linearise(arms: Sequence[Arm], populations: list[Population]) -> Linearised:
    nodes = {name: site for arm in arms for name, site in arm.bound.plain.nodes.items()}
    if has_modules(nodes):
        raise Unreachable("the model has a module's weights")
    if any(x.options["kind"] == "published" for x in populations):
        raise Unreachable("the published network has no scale")
    if not all(arm.study.mask.any() for arm in arms):
        raise Unreachable("events count only in a likelihood")
    shared = shared_scalars(populations, nodes)
    moves = Moves(populations, _without_hyperparameters(shared, arms, populations))
    if not 0 < (count := len(moves.sizes)) <= SIMULATED.most_moves:
        raise Unreachable(f"it has {count} parameters, and the limit is {SIMULATED.most_moves}")
    parts = [(_Published if arm.summaries else _Individual)(arm, populations) for arm in arms]
    subjects, widest = sum(x.subjects for x in parts), moves.widest

    def slopes(steps: Tensor) -> Tensor:
        """``(count, F)``: both sides of each step share their random numbers."""
        if len(parts) == 1 and isinstance(parts[0], _Individual):
            with suppress(Untraceable):
                return parts[0].replayed(moves, steps)
        return torch.stack([difference(x, int(torch.randint(2**62, ()))) for x in steps])

    def difference(step: Tensor, seed: int) -> Tensor:
        """A step that leaves the values on which the model runs is shortened, in place."""
        for _ in range(_HALVINGS):
            try:
                up = torch.cat([x.mean(moves, step, seed) for x in parts])
                down = torch.cat([x.mean(moves, -step, seed) for x in parts])
                return (up - down) / 2
            except Exception as error:
                step, reason = step.div_(2), f"{type(error).__name__}: {error}"
        raise Unreachable(f"the model fails beside the fit ({reason})")

    # The first round only finds how long a step each direction needs.
    root = torch.diag(0.3 * moves.sizes / count**0.5)
    tried: list[list[tuple[Tensor, Tensor]]] = []
    for number in range(max(3, round(SIMULATED.differences / 2 / count))):
        steps = [torch.linalg.qr(torch.randn_like(root))[0] @ root * count**0.5 for _ in range(2)]
        tried = (tried if number > 1 else []) + [[(x, slopes(x)) for x in steps]]
        # The noise of two independent halves adds nothing to their product.
        one, other = (
            torch.linalg.lstsq(*map(torch.cat, zip(*half, strict=True)), driver="gels").solution
            for half in zip(*tried, strict=True)
        )
        information = _positive(root @ (one @ other.T + other @ one.T) / 2 @ root.T)
        inverse = torch.linalg.inv(root)
        information = inverse @ information @ inverse.T
        precision = 2 * count * information / subjects + torch.diag(count**0.5 / widest.square())
        root = torch.linalg.cholesky(torch.linalg.inv(precision + inverse @ inverse.T / 16)).T
    slope, prior = (one + other) / 2, torch.eye(count).double()
    root = torch.linalg.cholesky(torch.linalg.inv(information + prior))
    # The score counts for less where the slopes' own noise has added to its variance.
    gain = torch.linalg.solve(slope @ slope.T + 1e-6 * prior, information).T
    score = slope @ torch.cat([x.gap for x in parts])
    step = torch.linalg.solve(gain @ information + prior, gain @ score)
    known = Information(information, moves.unknowns, moves.varying)
    return Linearised(moves, known, root, step, subjects)


def _positive(matrix: Tensor) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp(min=0) @ axes.T


def _simulate(
    arm: Arm, shared: Values, source: Source, count: int, rows: Tensor | slice = slice(None)
) -> Simulation:
    """``count`` simulations of an arm whose model is bound to these ``rows`` of its study."""
    bound, draws = arm.bound, list[Values]()

    def kept(subjects: Tensor, copies: int) -> Draw:
        draws.append((draw := source(subjects, copies)).values)
        return draw

    if arm.remote and workers(bound) > 1:
        parts = [outcomes_on_workers(bound, shared, kept) for _ in range(count)]
    else:
        try:
            parts = [bound.map(Run.outcomes, shared, kept, count)]
        except Exception:  # one that raises by chance may never pass on so many subjects
            draws.clear()
            parts = [bound.map(Run.outcomes, shared, kept, 1) for _ in range(count)]
    outcomes = {name: torch.cat([x[name] for x in parts]) for name in parts[0]}
    values, finite = outcomes["values"], outcomes["values"].isfinite()
    failed = outcomes["failed"] | (arm.study.mask[rows] & ~finite).flatten(2).any(2)
    simulation = Simulation(torch.where(finite, values, 0.0), failed, outcomes.get("last"), [])
    if failed.all():
        raise Unreachable("every simulated subject fails")
    if not simulation.failures:
        return simulation
    drawn = {name: torch.cat([x[name] for x in draws]) for name in draws[0]}
    return rerun_failed(bound, shared, drawn, simulation, seen=False)


class _Individual:
    """The means of the features, in units of their sampling error."""

    def __init__(self, arm: Arm, populations: list[Population]) -> None:
        bound, self.subjects = arm.bound, len(arm.study)
        order = torch.randperm(self.subjects) if bound.divisible else torch.arange(self.subjects)
        chunks = order.split(_CHUNK) if bound.divisible else [order]
        many = min(max(SIMULATED.moment_draws // self.subjects, 6 if len(chunks) > 2 else 24), 128)

        def simulations(count: int) -> Iterator[tuple[Tensor, Simulation]]:
            for rows in reversed(chunks):
                some = bound.on(rows) if bound.divisible else bound
                data = arm.data and arm.data[rows]
                self.rows, self.arm = rows, arm._replace(bound=some, data=data)
                yield rows, _simulate(self.arm, *source_of(populations, data), count, rows)

        self.features = Features(arm.study, simulations(min(2 * many, 24)))
        self.populations, gap = populations, arm.study.observed.new_zeros(())
        for rows, simulation in simulations(many):
            features = self.features.of(simulation, rows)
            gap = gap + (self.features.of_data(rows)[0] - features.mean(0)).sum(0)
        offsets = (features - features.mean(0)).flatten(0, 1)
        freedom = (many - 1) * len(rows)
        # The inverse of a sample's covariance is too large, by this much.
        covariance = offsets.T @ offsets / max(freedom - offsets.shape[1], freedom / 2)
        variances, axes = torch.linalg.eigh(covariance)
        variances = variances.clamp(min=0) + SIMULATED.feature_ridge
        self.whitening = axes * (variances / self.subjects).rsqrt()
        self.gap = (gap / self.subjects @ self.whitening).cpu()

    @property
    def copies(self) -> int:
        return max(1, (256 if self.arm.bound.batchable else 128) // len(self.rows))

    def mean(self, moves: Moves, step: Tensor, seed: int) -> Tensor:
        with seeded(seed), moves.at(step, self.arm.data, symmetric=True) as values:
            simulation = _simulate(self.arm, *values, self.copies, self.rows)
        return (self.features.means(simulation, self.rows).mean(0) @ self.whitening).cpu()

    @cached_property
    def recorded(self) -> "Recorded | None":
        """The model as native code. None with classes, whose moving odds a replay cannot follow."""
        from ..native.recording import record  # imports numba

        if not (self.arm.remote or any(x.discrete for x in self.populations)):
            with suppress(Exception):  # the model has run, so whatever is raised is the recording's
                return record(self.arm.bound, self.populations, self.arm.data, gradient=False)
        return None

    def replayed(self, moves: Moves, steps: Tensor) -> Tensor:
        """Half the change of `mean` across each step, in native code; or `Untraceable`."""
        if (recorded := self.recorded) is None:
            raise Untraceable
        starts = np.cumsum([0, *map(torch.numel, recorded.leaves)])
        first = dict(zip(recorded.leaves, starts, strict=False))
        units = np.zeros((len(moves.scalars), starts[-1]))
        for row, scalar in zip(units, moves.scalars, strict=True):
            row[first[scalar.leaf] + scalar.position] = scalar.unit
        per_step, changes = self.copies * len(self.rows), []

        def means(some: Tensor, drawn: list[Standard]) -> Tensor:
            maps, shared = moves.split(some, symmetric=True)
            moved = [x._replace(points=move(x)) for x, move in zip(drawn, maps, strict=True)]
            points = recorded.sites.rows(moved)
            simulation = recorded.simulate(points, (shared.numpy() @ units).repeat(per_step, 0))[0]
            if simulation.failures:
                raise Untraceable
            return self.features.means(simulation, self.rows).unflatten(0, (len(some), -1)).mean(1)

        for some in steps.split(max(1, _VALUES_AT_ONCE // (per_step * recorded.bound.size))):
            drawn = recorded.sites.draw(len(some) * self.copies)
            with aside():
                up = means(some, drawn)
            changes.append((up - means(-some, drawn)) / 2)
        return torch.cat(changes) @ self.whitening


class _Published:
    """An arm's published summaries, in units of their sampling error."""

    def __init__(self, arm: Arm, populations: list[Population]) -> None:
        assert arm.summaries is not None
        self.arm, self.subjects = arm, len(arm.summaries)
        self.statistics = statistics = Statistics(arm.summaries, arm.study)
        count = min(max(8, 32 * self.subjects // len(arm.study)), 64)
        values = statistics.values(_simulate(arm, *source_of(populations, arm.data), count))
        covariance = torch.atleast_2d(statistics.influence(values[:8].flatten(0, 1)).T.cov())
        scale, whitening = statistics.whitening(covariance, SIMULATED.feature_ridge)
        self.whitening = whitening / scale[:, None] * self.subjects**0.5
        expected = torch.stack([*map(statistics.expected, values)]).mean(0)
        self.gap = ((statistics.published - expected) @ self.whitening).cpu()

    def mean(self, moves: Moves, step: Tensor, seed: int) -> Tensor:
        with seeded(seed), moves.at(step, self.arm.data, symmetric=True) as values:
            simulated = self.statistics.values(_simulate(self.arm, *values, 1))[0]
        return (self.statistics.expected(simulated) @ self.whitening).cpu()


def _without_hyperparameters(
    shared: list[Scalar], arms: Sequence[Arm], populations: list[Population]
) -> list[Scalar]:
    """Drop the shared values that change a learned site's prior, and no simulation."""

    def run(arm: Arm, moved: list[Scalar]) -> tuple[Tensor, Tensor]:
        bound = arm.bound
        bound = bound.on(torch.arange(min(len(bound), 32))) if bound.divisible else bound
        with seeded(0), nudged(moved, [0.1] * len(moved)):
            run = bound.run(*source_of(populations, arm.data))
            sites = [x for x in run.latent(True) if x["infer"].get("learned")]
            prior = torch.tensor([float(x["fn"].log_prob(x["value"]).sum()) for x in sites])
            return run.outcomes()["values"].nan_to_num(), prior

    def describes(site: str) -> bool:
        moved = [run(arm, [x for x in shared if x.site == site]) for arm in arms]
        pairs = [*zip(moved, unmoved, strict=True)]
        return all(a[0].equal(b[0]) and not a[1].equal(b[1]) for a, b in pairs)

    unmoved = [run(arm, []) for arm in arms] if shared else []
    dropped = {site for site in {x.site for x in shared} if describes(site)}
    return [x for x in shared if x.site not in dropped]
