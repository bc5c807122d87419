"""Simulate a study without running its model, from one run that was recorded as native code.

The code leads from each subject's draw and the shared values, through any solves, to the parameters
of every measurement's distribution. Torch then draws from those as it does in a run of the model.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..._kernels import as_array, run_in_chunks
from ..._process import aside, seeded
from ...compiler import operations
from ...compiler.expression import ZERO, Expr, equal, rows, where
from ...compiler.mapping import Inputs, Mapped
from ...compiler.operations import Untraceable
from ...compiler.recording import Recording
from ...compiler.slopes import Slopes, slopes_of, stacked
from ...dynamics.ode.compiled import Replay
from ...dynamics.solution import Solution
from ...model.bound import BoundModel
from ...model.coordinates import Coordinates
from ...model.decentring import is_gaussian, standard_site
from ...model.observations import Observation
from ...model.params import leaves_behind, param_state
from ...model.run import Run, Simulation, Values
from ...model.sites import describe
from ...population.population import Population, Standard

_VALUES_AT_ONCE = 50_000
"""Of a solve's states and tangents, which then stay in the processor's cache."""
_VALUES_PER_THREAD = 10_000
_FEW_TANGENTS, _SMALL_SOLVE = 6, 64


@dataclass(frozen=True, eq=False)
class Subject:
    """A row of ``own`` has each population's point and classes, and then the kept sites' etas."""

    populations: list[Population]
    etas: Coordinates

    def rows(self, drawn: Sequence[Standard], count: int) -> Tensor:
        parts = [
            y.reshape(count, -1)
            for x in drawn
            for y in (x.points, *x.classes.values())
            if y.numel()
        ]
        like = self.etas.loc
        parts += [like.new_empty(count, len(x.loc)).normal_() for x in self.etas.sites]
        return (
            parts[0]
            if len(parts) == 1
            else torch.cat([like.new_empty(count, 0), *(x.to(like) for x in parts)], 1)
        )

    def values(self, own: Tensor) -> Values:
        """The sites, from ``(K, N, columns)``."""
        values, start = Values(), 0
        for each in self.populations:
            if each.width:
                values |= each.constrain(own[..., start : (start := start + each.width)])
            for site in each.discrete:
                label = own[..., start : (start := start + math.prod(site.shape))]
                label = label.reshape(*own.shape[:2], *site.shape).detach()
                values[site.name] = label if site.support["kind"] == "bernoulli" else label.long()
        return values | (self.etas.constrain(own[..., start:]) if len(self.etas) else {})


@dataclass(frozen=True, eq=False)
class Recorded:
    """``groups`` are the parameters of each site in turn, and last any `_prior_cost`.

    The first shared loads are the elements of ``leaves``.
    """

    bound: BoundModel
    subject: Subject
    leaves: list[Tensor]
    run: Run
    hierarchical: bool
    solves: list[Replay]
    groups: tuple[tuple[Expr, ...], ...]
    data: Inputs
    width: int

    @property
    def params(self) -> list[str]:
        return [name for name, site in self.run.nodes.items() if site["type"] == "param"]

    def simulate(self, own: Tensor) -> tuple[Simulation, Tensor | None]:
        """At ``(copies * N, columns)`` rows; with the mean of any `_prior_cost`."""
        found, status = self.parameters(own)
        given, sites = iter(found), []
        for site in self.run.sites:
            size = site.measured.shape[2]
            values = [
                x if x.shape[3] == size else x[..., :size]
                for _, x in zip(_names(site), given, strict=False)
            ]
            sites.append(_Redrawn(site, values))
        run = replace(self.run, outer=found[0].shape[:1], solutions=[Solution(found[0], status)])
        vars(run)["sites"] = sites
        cost = found[-1][:, :, 0, 0].mean() if self.hierarchical else None
        return Simulation.of(run.outcomes(), [run]), cost

    def parameters(self, own: Tensor) -> tuple[Sequence[Tensor], np.ndarray]:
        """Each group as ``(copies, N, T, D)``, and the status of each row's solves."""
        wanted = torch.is_grad_enabled() and any(x.requires_grad for x in (own, *self.leaves))
        moving = self.slopes.moving if wanted else ((),) * len(self.solves)
        points, shared = as_array(own), self.data.shared.copy()
        if self.leaves:
            values = np.concatenate([x.numpy(force=True).ravel() for x in self.leaves])
            shared[: len(values)] = values
        subjects, times = self.data.value.shape[:2]
        shape, status = (len(own), times, len(self.groups[0])), np.zeros(len(own), np.int64)
        found = [torch.empty(shape, dtype=x, device="cpu") for x in self._dtypes]
        arrays, rows = [x.numpy() for x in found], np.arange(len(own)) % subjects
        size = times * (
            shape[2] + sum(x.size * (1 + len(y)) for x, y in zip(self.solves, moving, strict=True))
        )
        chunks: list[tuple[slice, Inputs]] = []

        @np.errstate(over="ignore")
        def work(start: int, stop: int) -> None:
            count = math.ceil((stop - start) / max(256, _VALUES_AT_ONCE // size))
            for i in range(count):
                part = slice(*(start + (stop - start) * j // count for j in (i, i + 1)))
                given = Inputs(points[part], self.data.subject, shared=shared, rows=rows[part])
                solved = [
                    solve(Mapped(solve.inputs)(given)[0], given.rows, columns)
                    for solve, columns in zip(self.solves, moving, strict=True)
                ]
                for _, own in solved:
                    status[part] = np.maximum(status[part], own)
                states = stacked([x for x, _ in solved]) if solved else given.state
                given = given._replace(value=self.data.value, state=states)
                plain = given._replace(state=states[:1])
                for array, group in zip(arrays, Mapped((), self.groups)(plain)[1], strict=True):
                    array[part] = group
                chunks.extend([(part, given)] * wanted)

        run_in_chunks(work, len(own), grain=1 + _VALUES_PER_THREAD // size)
        found = [x.view(-1, subjects, *shape[1:]) for x in found]
        if not wanted:
            return found, status
        return _Attached.apply(found, partial(self._pull_back, chunks), own, *self.leaves), status

    @cached_property
    def _dtypes(self) -> list[torch.dtype]:
        found = [getattr(x.base, name).dtype for x in self.run.sites for name in _names(x)]
        return [x if x.is_floating_point else torch.get_default_dtype() for x in found] + found[
            :1
        ] * self.hierarchical

    @cached_property
    def slopes(self) -> Slopes:
        outputs = [x for group in self.groups for x in group]
        # What is masked may be NaN, and must add nothing.
        pairs = zip(rows("pull", 0, len(outputs)), outputs, strict=True)
        total = sum((pull * where(equal(pull, 0), 0, x) for pull, x in pairs), ZERO)
        leaves = rows("own", 0, self.width) + rows("shared", 0, sum(map(torch.numel, self.leaves)))
        fixed = len(self.subject.etas)
        leaves[self.width - fixed : self.width] = rows("none", 0, fixed)
        return slopes_of(
            total, tuple((x.size, x.inputs) for x in self.solves), self.width, tuple(leaves)
        )

    def _pull_back(self, chunks: list[tuple[slice, Inputs]], grads: Sequence[Tensor]) -> list[Any]:
        arrays = [x.numpy().reshape(-1, *x.shape[2:]) for x in grads]
        gradient = np.empty((len(arrays[0]), len(self.slopes.chained.totals)))

        def work(start: int, stop: int) -> None:
            for part, given in chunks[start:stop]:
                pull = np.stack([x[part] for x in arrays], dtype=np.float64)
                totals = self.slopes.summed(given._replace(pull=pull))[0]
                gradient[part] = self.slopes.gradient(given, totals)

        run_in_chunks(work, len(chunks))
        with np.errstate(all="ignore"):
            found, shared, start = [gradient[:, : self.width]], gradient[:, self.width :].sum(0), 0
        found += [
            shared[start : (start := start + x.numel())].reshape(x.shape) for x in self.leaves
        ]
        return found


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, found: list[Tensor], pull_back: Any, *inputs: Tensor) -> Any:
        ctx.pull_back, ctx.dtypes = pull_back, [x.dtype for x in inputs]
        return tuple(x.detach() for x in found)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        pairs = zip(ctx.pull_back(grads), ctx.dtypes, strict=True)
        return None, None, *(torch.from_numpy(x).to(dtype) for x, dtype in pairs)


class _Redrawn(Observation):
    """A site with other ``(K, N, T, D)`` parameters."""

    def __init__(self, site: Observation, values: Sequence[Tensor]) -> None:
        vars(self).update({k: x for k, x in vars(site).items() if k not in ("simulated", "stops")})
        self.base = type(site.base)(
            **dict(zip(_names(site), values, strict=True)), validate_args=False
        )

    def tidy(self, tensor: Tensor) -> Tensor:
        return tensor


def _names(site: Observation) -> list[str]:
    """Of the parameters from which its distribution can be made again."""
    if type(base := site.base) is dist.Delta:
        return ["v"]
    names = [*base.arg_constraints]
    if "probs" in names:
        names.remove("probs" if getattr(base, "_is_logits", "logits" in vars(base)) else "logits")
    return names


def _prior_cost(run: Run) -> Tensor:
    """``(1, N, 1, 1)``, whose mean has the gradient of `hyperparameter_term`."""
    learned = [x for x in run.latent(per_subject=True) if x["infer"].get("learned")]
    terms = [run.by_subject(x, x["fn"].log_prob(x["value"].detach()), 0) for x in learned]
    costs = [-x.nan_to_num(0.0, 0.0, 0.0).mean(-1) for x in terms]
    return sum(costs[1:], costs[0])[..., None, None]


def _read(run: Run, hierarchical: bool) -> list[Tensor]:
    def whole(site: Observation, name: str) -> Tensor:
        return site.tidy(
            getattr(site.base, name).expand(site.base.batch_shape + site.base.event_shape)
        )

    found = [whole(site, name) for site in run.sites for name in _names(site)]
    return [*found, _prior_cost(run)] if hierarchical else found


@contextmanager
def _apart() -> Iterator[None]:
    with seeded(0), poutine.block(), pyro.validation_enabled(False):
        yield


def _run(bound: BoundModel, subject: Subject, own: Tensor) -> Run:
    shared = {k: x for each in subject.populations for k, x in each.shared_values().items()}
    return replace(bound, divisible=False).run(shared, subject.values(own))


def _random_state() -> tuple[Any, ...]:
    numpys: Any = np.random.get_state()
    return (
        torch.get_rng_state().numpy().tobytes(),
        numpys[1].tobytes(),
        numpys[2:],
        random.getstate(),
    )


def record(
    bound: BoundModel,
    populations: list[Population],
    inputs: list[Tensor | None],
    like: Run,
    hierarchical: bool = False,
) -> Recorded:
    """The subjects of the run ``like``, checked against the model; or `Untraceable`.

    ``inputs`` are each population's covariates for them.
    """
    owned, store = {x for each in populations for x in each.sites}, param_state()["params"]
    kept = [x for x in like.latent(per_subject=True) if x["name"] not in owned]
    names = [name for name, site in like.nodes.items() if site["type"] == "param"]
    subjects, times = like.subjects, like.sites[0].measured.shape[1]
    for site in like.sites:
        known = type(site.base).__module__.startswith(("torch.distributions", "pyro.distributions"))
        if not known or (site.base.event_shape and type(site.base) is not dist.Delta):
            raise Untraceable(f"site {site.name!r} is a {type(site.base).__name__}")
        if isinstance(site.until, Tensor) or site.measured.shape[1] != times:
            raise Untraceable(f"site {site.name!r} has a rule on states, or its own times")
    if like.stochastic or not all(is_gaussian(x["fn"]) for x in kept):
        raise Untraceable("it draws random numbers of its own")
    if any(name not in store for name in names):
        raise Untraceable("it has params outside Pyro's store")
    leaves = [x.shared for x in populations if x.shared is not None] + [store[x] for x in names]
    with _apart(), torch.no_grad():
        plain = bound.plain.nodes
        etas = [describe(standard_site(plain[x["name"]]), bound.plate) for x in kept]
        subject = Subject(populations, Coordinates(etas, populations[0].loc))
        own = _drawn(subject, inputs, subjects)[None].clone()
        recording, used, before = Recording(subjects, times), 0, _random_state()
        recording.data["shared"] += [0.0] * sum(map(torch.numel, leaves))
        if own.shape[2]:
            recording.mark(own, operations.as_array(rows("own", 0, own.shape[2]))[None, None])
        for leaf in leaves:
            loads = rows("shared", used, leaf.numel())
            recording.mark(leaf, operations.as_array(loads).reshape(leaf.shape))
            used += leaf.numel()
        with recording.watching():
            found = _read(run := _run(bound, subject, own), hierarchical)
        if _random_state() != before:
            raise Untraceable("it draws random numbers of its own")
        groups = [recording.by_channel([x]) for x in found]
        widest = max(map(len, groups))
        groups = [(*x, *[ZERO] * (widest - len(x))) for x in groups]
        sites, nodes = run.sites, {name: run.nodes[name] for name in (bound.plate, *names)}
        vars(run := replace(run, nodes=nodes))["sites"] = sites
        made = Recorded(
            bound, subject, leaves, run, hierarchical, recording.solves, tuple(groups),
            recording.inputs(), own.shape[2],
        )  # fmt: skip
    for solve, moving in zip(made.solves, made.slopes.moving, strict=True):
        large = len(moving) > _FEW_TANGENTS and len(moving) * solve.size > _SMALL_SOLVE
        if large or solve.settings.adjoint:
            raise Untraceable("a solve is better served by its adjoint")
    check(made, inputs, thoroughly=True)
    return made


def _drawn(subject: Subject, inputs: list[Tensor | None], count: int) -> Tensor:
    pairs = zip(subject.populations, inputs, strict=True)
    return subject.rows([each.standard(count, given) for each, given in pairs], count)


def check(made: Recorded, inputs: list[Tensor | None], thoroughly: bool = False) -> None:
    """Raise `Untraceable` unless a run of the model agrees, up to the rounding of single precision.

    ``thoroughly``, it is at other shared values, and the gradient and the draws have to agree too.
    """
    before = [x.detach().clone() for x in made.leaves]
    try:
        with _apart(), torch.set_grad_enabled(thoroughly):
            torch.rand(())  # other draws than those that were recorded
            for leaf in made.leaves if thoroughly else ():
                leaf.data += 0.03 * torch.randn_like(leaf) * leaf.abs().clamp(0.01, 1)
            own = _drawn(made.subject, inputs, made.run.subjects).detach().requires_grad_()
            run = _run(made.bound, made.subject, own[None])
            plain, (found, status) = _read(run, made.hierarchical), made.parameters(own)
            found = [x[:, :, : y.shape[2], : y.shape[3]] for x, y in zip(found, plain, strict=True)]
            solved = ~run.failed() & torch.from_numpy(status == 0)
            sound = [x.isfinite() & solved[..., None, None] for x in plain]
            sizes = [_sizes(x.detach(), y) for x, y in zip(plain, sound, strict=True)]
            each = zip(found, plain, sizes, sound, strict=True)
            if not solved.any() or not all(
                ((x - y).abs() <= 1e-3 * z)[at].all() for x, y, z, at in each
            ):
                raise Untraceable("its recording gives other values than the model does")
            if thoroughly:
                probes = [torch.randn_like(x) / x * at for x, at in zip(sizes, sound, strict=True)]
                _check_gradient(made, own, probes, found, plain)
                _check_draws(run, plain)
    finally:
        for leaf, value in zip(made.leaves, before, strict=True):
            leaf.data.copy_(value)


def _sizes(values: Tensor, sound: Tensor) -> Tensor:
    size = torch.where(sound, values, 0.0).abs()
    return size + 0.01 * size.mean(2, keepdim=True) + 1e-4 * size.median() + 1e-25


def _check_gradient(
    made: Recorded, own: Tensor, probes: list[Tensor], found: list[Tensor], plain: list[Tensor]
) -> None:
    inputs = [own, *(x for x in made.leaves if x.requires_grad)]
    totals = [
        sum(
            (torch.where(x != 0, x * y, 0.0).sum() for x, y in zip(probes, each, strict=True)),
            0 * own.sum(),
        )
        for each in (found, plain)
    ]
    if leaves_behind(totals[1]) - set(inputs):
        raise Untraceable("it uses a tensor that needs a gradient, and is no param")
    ours, theirs = ([*torch.autograd.grad(x, inputs, materialize_grads=True)] for x in totals)
    learned = made.width - len(made.subject.etas)
    ours[0], theirs[0] = ours[0][:, :learned], theirs[0][:, :learned]
    for x, y in zip(ours, theirs, strict=True):
        x, y = (torch.atleast_1d(z)[torch.atleast_1d(y).isfinite()] for z in (x, y))
        # A few draws may lie at a kink, where rounding decides the slope.
        if (~((x - y).abs() <= 0.02 * y.abs() + 2e-3 * y.abs().mean() + 1e-3)).sum() > 0.02 * len(
            y
        ):
            raise Untraceable("its recording gives another gradient than the model does")


@torch.no_grad()
def _check_draws(run: Run, plain: list[Tensor]) -> None:
    given = iter(plain)
    for site in run.sites:
        twin = _Redrawn(site, [next(given) for _ in _names(site)])
        with aside():
            ours = twin.moment("mean")
        if not torch.allclose(ours, site.moment("mean"), rtol=1e-4, equal_nan=True):
            raise Untraceable(f"the distribution of site {site.name!r} cannot be made again")
