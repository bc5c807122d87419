"""The posterior of a Pyro model, or a potential, as a density of one unconstrained vector."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Cauchy, Independent, MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from .._process import default_device
from ..dynamics.solution import collecting
from ..model.plates import Message
from ..model.run import Model, Values
from .density import Density

_UNINFORMED = 2.0
"""A start that is not from the prior is within this of 0 in unconstrained space, as in Stan."""
_WIDER = (1.0, 1.0, 3.0, 10.0)
"""Multiples of that, taken in turn, in case the mass is far from both."""
_WIDE = Cauchy(0.0, _UNINFORMED, validate_args=False)
"""Stands in for a prior that cannot be drawn from, in unconstrained space."""
_NUMBERS_AT_ONCE = 2**14
"""Latent ones in one call, which bounds the memory of a search or a Hessian."""


class Target:
    """Evaluates many points in one call where that is seen to give the same values.

    Attributes:
        like: Unconstrained values of the right shapes and types.
        gradients, values: How many points have been evaluated, with a gradient and without.
    """

    def __init__(self, like: Values) -> None:
        self.like, self.gradients, self.values = like, 0, 0
        self.device = torch.get_default_device()
        self.together: Callable[[Tensor], Tensor] | None = None
        most = max(8, _NUMBERS_AT_ONCE // max(len(self.join(like)), 32))
        self.density = Density.by_autograd(self._log_prob).in_parts(most)

    def one(self, point: Tensor) -> Tensor:
        raise NotImplementedError

    def ways(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """Ways that may serve to evaluate ``(K, d)`` points at once."""
        yield torch.func.vmap(self.one)

    def constrain(self, point: Tensor) -> Values:
        return self.split(point)

    def locate(self, values: Values) -> Tensor:
        """The inverse of `constrain`."""
        return self.join(values)

    def prior(self) -> "Target":
        """A normalised density of the same points, from which its `scatter` draws exactly."""
        return _Around(self.like)

    def scatter(self, count: int) -> Tensor:
        """``(count, d)`` places to start from."""
        width = _UNINFORMED * torch.tensor(_WIDER).double().repeat(count)[:count, None]
        return width * (2 * torch.rand(count, len(self.join(self.like))).double() - 1)

    def culprit(self, point: Tensor) -> str:
        return "The potential"

    def split(self, points: Tensor) -> Values:
        parts = points.split([x.numel() for x in self.like.values()], -1)
        pairs = zip(self.like.items(), parts, strict=True)
        return {k: x.reshape(points.shape[:-1] + like.shape).to(like) for (k, like), x in pairs}

    def join(self, free: Values) -> Tensor:
        return torch.cat([free[name].detach().flatten().cpu().double() for name in self.like])

    def choose_way(self, points: Tensor) -> None:
        """Try the ways at ``(K, d)`` points at which the density is finite."""
        self.together = None
        values = (self.density.value(points[None]) for _ in range(2))
        if not torch.allclose(value := next(values), next(values), 1e-4, 1e-3):
            raise ValueError(
                "The density differs between two runs at the same values: the model draws random "
                "numbers outside its sample sites, as an SDE's solver does. Make them sites."
            )
        plain = self.density.at(points[None])
        slack = 1e-3 * plain.gradient.abs().amax(2, keepdim=True) + 1e-6
        for way in self.ways():
            with suppress(Exception):  # whatever a model raises on an extra axis, it runs without
                self.together = way
                wide = self.density.at(points[None])
                same = torch.allclose(self.density.value(points[None]), value, 1e-5, 1e-3)
                if same and ((wide.gradient - plain.gradient).abs() <= slack).all():
                    return
            self.together = None

    def _log_prob(self, points: Tensor) -> Tensor:
        if points.requires_grad:
            self.gradients += points.shape[1]
        else:
            self.values += points.shape[1]
        # A solve that fails is a density of 0, and needs no warning.
        with collecting(), default_device(self.device):
            if self.together is not None and points.shape[1] > 1:
                with suppress(torch.linalg.LinAlgError):
                    return self.together(points[0]).cpu().double().view(points.shape[:2])
            return torch.stack([self._guarded(point) for point in points[0]])[None]

    def _guarded(self, point: Tensor) -> Tensor:
        with suppress(torch.linalg.LinAlgError):
            if point.isfinite().all():
                return self.one(point).cpu().double().reshape(())
        return point.new_tensor(-math.inf)


class _Around(Target):
    def one(self, point: Tensor) -> Tensor:
        return _WIDE.log_prob(point - self.join(self.like)).sum()

    def scatter(self, count: int) -> Tensor:
        return self.join(self.like) + _WIDE.sample((count, len(self.join(self.like))))


class PotentialTarget(Target):
    def __init__(self, potential_fn: Callable[[Values], Tensor], like: Values) -> None:
        super().__init__(like)
        self.potential_fn = potential_fn

    def one(self, point: Tensor) -> Tensor:
        return -self.potential_fn(self.split(point))


class ModelTarget(Target):
    """Each support is read as the model runs, so one may depend on another site."""

    def __init__(self, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.device = partial(model, *args, **kwargs), torch.get_default_device()
        first = self._run(_Placed({}))
        if not first.free:
            raise ValueError("The model has no latent site, so there is nothing to sample.")
        super().__init__(first.free)
        self.batch_dims, self.improper = first.batch_dims, first.improper
        self.depth = max(*first.batch_dims.values(), *(x.dim() for x in first.terms.values()))

    def one(self, point: Tensor) -> Tensor:
        return self._run(_Placed(self.split(point))).total(None)

    def ways(self) -> Iterator[Callable[[Tensor], Tensor]]:
        yield self.broadcast
        yield from super().ways()

    @torch.no_grad()
    def constrain(self, point: Tensor) -> Values:
        return self._run(_Placed(self.split(point), scored=False)).values

    def locate(self, values: Values) -> Tensor:
        return self.start_by(lambda msg: values[msg["name"]])

    def prior(self) -> Target:
        return _PriorTarget(self)

    @torch.no_grad()
    def scatter(self, count: int) -> Tensor:
        """Draws from the priors, and every third one from around 0."""
        points = super().scatter(count)
        for row in (row for row in range(count) if row % 3 < 2):
            with suppress(torch.linalg.LinAlgError):
                drawn = self.join(self._run(_Placed({}, scored=False)).free)
                points[row] = drawn.where(drawn.isfinite(), points[row])
        return points

    @torch.no_grad()
    def start_by(self, strategy: Callable[[Message], Tensor]) -> Tensor:
        return self.join(self._run(_Placed({}, scored=False, draw=strategy)).free)

    @torch.no_grad()
    def culprit(self, point: Tensor) -> str:
        terms = self._run(_Placed(self.split(point))).terms
        bad = [name for name, x in terms.items() if not x.isfinite().all()]
        return f"The log density of site {bad[0]!r}" if bad else "The gradient of the log density"

    def broadcast(self, points: Tensor) -> Tensor:
        """Under one more axis, to the left of all the model's own."""
        free = {
            name: x.view(len(x), *[1] * (self.depth - self.batch_dims[name]), *x.shape[1:])
            for name, x in self.split(points).items()
        }
        return self._run(_Placed(free)).total((len(points), self.depth))

    def _run(self, placed: "_Placed") -> "_Placed":
        with poutine.block(), collecting(), default_device(self.device), placed:
            self.model()
        return placed


class _PriorTarget(ModelTarget):
    """The model runs only as far as its last latent site, and so seldom as far as a solver."""

    def __init__(self, whole: ModelTarget) -> None:
        vars(self).update(vars(whole))
        Target.__init__(self, whole.like)
        self.device = whole.device

    @torch.no_grad()
    def scatter(self, count: int) -> Tensor:
        points = torch.full((count, len(self.join(self.like))), math.nan, dtype=torch.float64)
        for row in range(count):
            with suppress(torch.linalg.LinAlgError):
                points[row] = self.join(self._run(_Placed({}, scored=False)).free)
        return points

    def _run(self, placed: "_Placed") -> "_Placed":
        prior = _Prior(placed.free, placed.scored, len(self.like), self.improper)
        with suppress(_Complete):
            super()._run(prior)
        return prior


class _Placed(Messenger):
    """Put each latent site at its unconstrained value, or draw one, and score every site."""

    def __init__(self, free: Values, scored: bool = True, draw: Any = None) -> None:
        super().__init__()
        self.free, self.scored, self.draw, self.fixed = dict(free), scored, draw, bool(free)
        self.values: Values = {}
        self.terms: Values = {}
        self.volumes: list[Tensor] = []
        self.batch_dims: dict[str, int] = {}
        self.improper: set[str] = set()

    def total(self, batch: tuple[int, int] | None) -> Tensor:
        """``batch`` is the length of the extra axis, and the number of axes to its right."""
        if batch is None:
            sums = [x.sum(dtype=torch.float64) for x in (*self.terms.values(), *self.volumes)]
        else:
            wide = [x for x in self.terms.values() if x.dim() > batch[1]] + self.volumes
            sums = [x.reshape(batch[0], -1).sum(1, dtype=torch.float64) for x in wide]
            sums += [x.sum(dtype=torch.float64) for x in self.terms.values() if x.dim() <= batch[1]]
        return sum(sums[1:], sums[0])

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if msg["value"] is None and (fn.subsample_size or fn.size) < fn.size:
                raise ValueError(
                    f"The plate {name!r} subsamples, so the density is random. Leave out "
                    "subsample_size."
                )
            return
        if msg["value"] is not None:
            return
        if name not in self.free:
            self.free[name], self.batch_dims[name] = self._drawn(msg), len(fn.batch_shape)
        onto = _onto(name, fn.support)
        msg["value"] = self.values[name] = onto(self.free[name])
        if self.scored and not _is_identity(onto):
            self.volumes.append(onto.log_abs_det_jacobian(self.free[name], msg["value"]))

    def _pyro_post_sample(self, msg: Message) -> None:
        if self.scored and not site_is_subsample(msg) and msg["mask"] is not False:
            if msg["name"] in self.terms:
                raise ValueError(f"The model has two sites named {msg['name']!r}. Rename one.")
            terms = msg["fn"].log_prob(msg["value"], *msg["args"], **msg["kwargs"])
            self.terms[msg["name"]] = scale_and_mask(terms, msg["scale"], msg["mask"])

    def _drawn(self, msg: Message) -> Tensor:
        name, fn = msg["name"], msg["fn"]
        if self.fixed:
            raise ValueError(f"Site {name!r} is sampled in only some runs. Sample it in every one.")
        if fn.has_enumerate_support or fn.support.is_discrete:
            raise ValueError(
                f"Site {name!r} is discrete, but these samplers move continuous sites only. Sum it "
                "out, as with MixtureSameFamily, or use NUTS, which enumerates it."
            )
        onto = _onto(name, fn.support)
        with suppress(NotImplementedError):  # an improper prior cannot be drawn from
            return onto.inv((self.draw(msg) if self.draw else fn.sample()).detach())
        self.improper.add(name)
        return _UNINFORMED * (2 * torch.rand(onto.inverse_shape(fn.shape())) - 1)


class _Complete(Exception):
    """Every latent site has its value."""


class _Prior(_Placed):
    """Scores the latent sites as they are drawn: with no mask and no scale."""

    def __init__(self, free: Values, scored: bool, sites: int, improper: set[str]) -> None:
        super().__init__(free, scored)
        self.sites, self.improper = sites, improper

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is not None or site_is_subsample(msg):
            return
        fn, name = _unmasked(msg["fn"]), msg["name"]
        if name not in self.free:
            onto = _onto(name, fn.support)
            if name in self.improper:
                self.free[name] = _WIDE.sample(onto.inverse_shape(fn.shape()))
            else:
                self.free[name] = onto.inv(fn.sample())
        known = len(self.volumes)
        super()._pyro_sample(msg)
        if self.scored and name in self.improper:
            self.volumes[known:] = [_WIDE.log_prob(self.free[name])]
        elif self.scored:
            self.terms[name] = fn.log_prob(msg["value"])
        if len(self.values) == self.sites:
            raise _Complete

    def _pyro_post_sample(self, msg: Message) -> None:
        pass


def _unmasked(fn: Any) -> Any:
    if isinstance(fn, torch.distributions.Independent):
        return Independent(_unmasked(fn.base_dist), fn.reinterpreted_batch_ndims)
    if isinstance(fn, MaskedDistribution):
        return _unmasked(fn.base_dist).expand(fn.batch_shape)
    return fn


def _onto(name: str, support: Any) -> Transform:
    if isinstance(support, constraints.independent):
        inner = _onto(name, support.base_constraint)
        return torch.distributions.IndependentTransform(inner, support.reinterpreted_batch_ndims)
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        base = support
        while hasattr(base, "base_constraint"):
            base = base.base_constraint
        if not any(isinstance(x, Tensor) for x in vars(base).values()):  # all have one support
            support = support.base_constraint
    try:
        return biject_to(support)
    except NotImplementedError:
        raise ValueError(
            f"The support of site {name!r}, {support}, cannot be reached from unconstrained space. "
            "Sample it from a distribution that covers it, and add its density by pyro.factor."
        ) from None


def _is_identity(transform: Any) -> bool:
    while isinstance(transform, torch.distributions.IndependentTransform):
        transform = transform.base_transform
    return getattr(transform, "parts", None) == []
