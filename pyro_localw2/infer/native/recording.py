"""Record a run of a model for `Recorded`, and check the record against other runs."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..._process import aside, seeded
from ...compiler.expression import ZERO, rows
from ...compiler.operations import Untraceable, as_array
from ...compiler.recording import Recording
from ...data import Trajectories
from ...model.bound import BoundModel
from ...model.coordinates import Coordinates
from ...model.decentring import is_gaussian, standard_site
from ...model.params import leaves_behind, param_state
from ...model.run import Run
from ...model.sites import describe
from ...population.moves import shared_values
from ...population.population import Population
from .replay import Recorded, Redrawn, Sites, parameters_of

_MOST_VALUES = 100_000
"""Beyond these, torch's cost per call is lost in the work, which it does in single precision."""
_FEW_TANGENTS, _SMALL_SOLVE = 6, 64
"""With more tangents, and more of their values, an adjoint gains more than a replay would."""


def record(
    bound: BoundModel,
    populations: list[Population],
    data: Trajectories | None,
    hierarchical: bool = False,
    gradient: bool = True,
) -> Recorded:
    """Record and check the model, or raise `Untraceable`. ``data`` holds the covariates."""
    like, store = bound.plain, param_state()["params"]
    owned = {name for population in populations for name in population.sites}
    kept = [x for x in like.latent(per_subject=True) if x["name"] not in owned]
    names = [name for name, site in like.nodes.items() if site["type"] == "param"]
    if len(bound) * bound.size > _MOST_VALUES:
        raise Untraceable("the study is so large that it would gain nothing")
    if like.stochastic or not all(is_gaussian(x["fn"]) for x in kept):
        raise Untraceable("it draws random numbers of its own")
    if any(name not in store for name in names):
        raise Untraceable("it has params outside Pyro's store")
    if not like.sites[0].measured.is_cpu or like.subjects != like.nodes[bound.plate]["fn"].size:
        raise Untraceable("it is not on the CPU, or subsamples by itself")
    leaves = [x.shared for x in populations if x.shared is not None] + [store[x] for x in names]
    count = len(bound)
    with _isolated(), torch.no_grad():
        etas = [describe(standard_site(x), bound.plate) for x in kept]
        inputs = [x.encoding.of_values(data, count) for x in populations]
        sites = Sites(populations, inputs, count, Coordinates(etas, populations[0].loc))
        draws = sites.rows(sites.draw(1))[None].clone()
        recording, used = Recording(count, like.sites[0].measured.shape[1]), 0
        for tensor, shape in [(draws, (1, 1, draws.shape[2])), *((x, x.shape) for x in leaves)]:
            if size := int(np.prod(shape)):
                recording.mark(tensor, as_array(rows("own", used, size)).reshape(shape))
                used += size
        before = _random_state()
        with recording.watching():
            _check_sites(run := _run(bound, sites, draws), recording.times)
            parameters = _read(run, hierarchical)
        if _random_state() != before:
            raise Untraceable("it draws random numbers of its own")
        groups = [recording.by_channel([x]) for x in parameters]
        groups = [(*x, *[ZERO] * (max(map(len, groups)) - len(x))) for x in groups]
        dtypes = [x.dtype if x.is_floating_point() else draws.dtype for x in parameters]
        bare = replace(run, nodes={name: run.nodes[name] for name in (bound.plate, *names)})
        vars(bare)["sites"] = run.sites
        recorded = Recorded(
            bound, sites, draws.shape[2], leaves, bare, hierarchical, recording.solves,
            tuple(groups), dtypes, recording.inputs(), _observed(run),
        )  # fmt: skip
    tangents = recorded.slopes.moving if gradient else ()
    for solve, moving in zip(recorded.solves, tangents, strict=False):
        large = len(moving) > _FEW_TANGENTS and len(moving) * solve.size > _SMALL_SOLVE
        if large or solve.settings.adjoint:
            raise Untraceable("a solve is better served by its adjoint")
    with _at_other_shared_values(recorded):
        check(recorded, gradient)
    return recorded


@contextmanager
def _isolated() -> Iterator[None]:
    with seeded(0), poutine.block(), pyro.validation_enabled(False):
        yield


@contextmanager
def _at_other_shared_values(recorded: Recorded) -> Iterator[None]:
    """A param has no prior to give its scale, and moves by its own size."""
    before, populations = [x.detach().clone() for x in recorded.leaves], recorded.sites.populations
    try:
        with seeded(1):
            for leaf, value in zip(recorded.leaves, before, strict=True):
                has_prior = any(leaf is x.shared for x in populations)
                unit = 1.0 if has_prior else value.abs().clamp(0.01, 1)
                leaf.data += 0.05 * unit * torch.randn_like(value)
        yield
    finally:
        for leaf, value in zip(recorded.leaves, before, strict=True):
            leaf.data.copy_(value)


def _run(bound: BoundModel, sites: Sites, draws: Tensor) -> Run:
    shared = shared_values(sites.populations)
    return replace(bound, divisible=False).run(shared, sites.values(draws))


def _random_state() -> list[Any]:
    numpys: Any = np.random.get_state()
    torchs = torch.get_rng_state().numpy().tobytes()
    return [torchs, numpys[1].tobytes(), numpys[2:], random.getstate()]


def _check_sites(run: Run, times: int) -> None:
    for site in run.sites:
        known = type(site.base).__module__.startswith(("torch.distributions", "pyro.distributions"))
        if not known or (site.base.event_shape and type(site.base) is not dist.Delta):
            raise Untraceable(f"site {site.name!r} is a {type(site.base).__name__}")
        if isinstance(site.until, Tensor) or site.measured.shape[1] != times:
            raise Untraceable(f"site {site.name!r} has a rule on states, or its own times")


def _read(run: Run, hierarchical: bool) -> list[Tensor]:
    """The groups of `Recorded`. The last one's mean has the gradient of `hyperparameter_term`."""
    parameters = []
    for site in run.sites:
        shape = site.base.batch_shape + site.base.event_shape
        parameters += [site.tidy(getattr(site.base, x).expand(shape)) for x in parameters_of(site)]
    if not hierarchical:
        return parameters
    learned = [x for x in run.latent(per_subject=True) if x["infer"].get("learned")]
    terms = [run.by_subject(x, x["fn"].log_prob(x["value"].detach()), 0) for x in learned]
    costs = [-x.nan_to_num(0.0, 0.0, 0.0).mean(-1) for x in terms]
    return [*parameters, sum(costs[1:], costs[0])[..., None, None]]


def _observed(run: Run) -> list[Tensor]:
    pairs = zip(run.sites, run.measurements, strict=True)
    return [torch.where(x.measured, x.recorded, torch.nan) for x, y in pairs if y["is_observed"]]


def check(recorded: Recorded, gradient: bool = False) -> None:
    """Raise `Untraceable` unless a run of the model agrees, up to single precision's rounding."""
    with _isolated(), torch.set_grad_enabled(gradient):
        torch.rand(())  # other draws than those that were recorded
        draws = recorded.sites.rows(recorded.sites.draw(1)).detach().requires_grad_()
        run = _run(recorded.bound, recorded.sites, draws[None])
        pairs = zip(_observed(run), recorded.observed, strict=True)
        if not all(x.shape == y.shape and x.allclose(y, 0, 0, equal_nan=True) for x, y in pairs):
            raise Untraceable("it observes other values than its recording does")
        plain = _read(run, recorded.hierarchical)
        padded, status = recorded.parameters(draws)
        replayed = [x[:, :, : y.shape[2], : y.shape[3]] for x, y in zip(padded, plain, strict=True)]
        solved, probes = ~run.failed() & torch.from_numpy(status == 0), []
        for ours, theirs in zip(replayed, plain, strict=True):
            sound = theirs.isfinite() & solved[..., None, None]
            size = torch.where(sound, theirs.detach(), 0.0).abs()
            size = size + 0.01 * size.mean(2, keepdim=True) + 1e-4 * size.median() + 1e-25
            if not (solved.any() and ((ours - theirs).abs() <= 1e-3 * size)[sound].all()):
                raise Untraceable("its recording gives other values than the model does")
            probes.append(torch.randn_like(size) / size * sound)
        if gradient:
            totals = (_along(probes, x) + 0 * draws.sum() for x in (replayed, plain))
            _check_gradient(recorded, draws, *totals)
        given = iter(plain)
        for site in run.sites:
            twin = Redrawn(site, [next(given) for _ in parameters_of(site)])
            with aside():
                mean = twin.moment("mean")
            if not torch.allclose(mean, site.moment("mean"), rtol=1e-4, equal_nan=True):
                raise Untraceable(f"the distribution of site {site.name!r} cannot be made again")


def _along(probes: list[Tensor], groups: Sequence[Tensor]) -> Any:
    return sum(torch.where(x != 0, x * y, 0.0).sum() for x, y in zip(probes, groups, strict=True))


def _check_gradient(recorded: Recorded, draws: Tensor, replayed: Tensor, plain: Tensor) -> None:
    inputs = [draws, *(x for x in recorded.leaves if x.requires_grad)]
    if leaves_behind(plain) - set(inputs):
        raise Untraceable("it uses a tensor that needs a gradient, and is no param")
    both = [torch.autograd.grad(x, inputs, materialize_grads=True) for x in (replayed, plain)]
    learned = recorded.width - len(recorded.sites.etas)
    for ours, theirs in zip(*([*x[0].T[:learned], *x[1:]] for x in both), strict=True):
        ours, theirs = (x[theirs.isfinite()] for x in (ours, theirs))
        close = (ours - theirs).abs() <= 0.02 * theirs.abs() + 2e-3 * theirs.abs().mean() + 1e-3
        if (~close).sum() > 0.02 * len(close):  # a few draws may lie at a kink
            raise Untraceable("its recording gives another gradient than the model does")
