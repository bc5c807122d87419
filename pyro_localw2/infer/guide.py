"""What all population guides share: how they meet a model, and the sites outside the plate."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import get_plates
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .covariates import Encoding, covariates_of
from .hierarchy import check_priors
from .plates import Message, frame_of, is_latent
from .population import SUMMARY_DRAWS, Draw, Population
from .process import seeded
from .sites import Site, survey


class PopulationGuide(AutoGuide):
    """A guide that draws every subject's parameters afresh from one learned population.

    It takes its plates from the model itself, by running it as far as the last latent site, so
    it follows any number of subjects and any subsampling.
    """

    def __init__(
        self,
        model: Callable[..., Any] | None,
        options: dict[str, Any],
        *,
        plate: str | None,
        keep_prior: Iterable[str],
        covariates: Iterable[str],
    ) -> None:
        super().__init__(model)
        self._options = options
        self.plate = plate
        self.keep_prior = _names(keep_prior)
        self.covariates = _names(covariates)
        self._params: dict[str, Tensor] = {}
        """The model's params that go with the population, from which `fit` continues."""

    @property
    def _learned(self) -> Population:
        """The learned population, which needs no model."""
        if not self._ready:
            raise RuntimeError(
                f"This {type(self).__name__} has not seen its model's data yet. Train it first, or "
                "call it once with the model's arguments."
            )
        # Reading a submodule as an attribute would let the param store swap its weights.
        return self._modules["_population"]  # type: ignore[return-value]

    @property
    def _ready(self) -> bool:
        return "_population" in self._modules

    def _prepare(self, *args: Any, **kwargs: Any) -> None:
        """Look at the model and start the population at its prior, unless that is done."""
        if self._ready:
            return
        root, visible = self._root(), None
        if self.master is not None:
            with poutine.block(), pyro.validation_enabled(False), torch.no_grad():
                visible = poutine.trace(self.model).get_trace(*args, **kwargs).nodes

        def learned(name: str) -> bool:
            return name not in self.keep_prior and (visible is None or name in visible)

        found = survey(root, args, kwargs, self.plate, learned)
        latent = [name for name, site in found.trace.nodes.items() if is_latent(site)]
        if unknown := [name for name in self.keep_prior if name not in latent]:
            raise ValueError(f"keep_prior names {unknown}, but the latent sites are {latent}.")
        check_priors(found, conditional=bool(self.covariates))
        self.plate = found.plate
        encoding = Encoding.of(covariates_of(args, kwargs, self.covariates), self.covariates)
        values = [found.trace.nodes[site.name]["value"] for site in found.sites]
        like = next((value for value in values if value.is_floating_point()), torch.empty(0))
        population = Population(found.sites, encoding, self._options)
        self.add_module("_population", population.to(like.device, like.dtype))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self._prepare(*args, **kwargs)
        frames = [frame for frame in get_plates() if frame.vectorized]
        outer = [1] * -min((frame.dim or 0 for frame in frames), default=0)
        for frame in frames:
            outer[frame.dim or 0] = frame.size
        substitute = _GuideRun(self, tuple(outer), args, kwargs)
        if self._learned.sites:
            with suppress(_Finished), pyro.validation_enabled(False), substitute:
                self._root()(*args, **kwargs)
        return substitute.values

    def _announce(self) -> None:
        """Show the weights to ``SVI``. They replace whatever the param store has by that name."""
        store = pyro.get_param_store()
        for name, weight in self._learned.named_parameters():
            name = f"{self._pyro_name}.{name}"
            if name in store and store[name] is not weight:
                del store[name]
            if not pyro.settings.get("module_local_params"):
                pyro.param(name, weight)

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's median over the population, in the shape of one subject's value."""
        return {name: x[0] for name, x in self.quantiles([0.5], *args, **kwargs).items()}

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's quantiles over the population, along a new first axis."""
        if args or kwargs:
            self._prepare(*args, **kwargs)
        with seeded(0):
            draws = self._learned.sample(SUMMARY_DRAWS)
        ranks = (torch.as_tensor(quantiles) * (SUMMARY_DRAWS - 1)).round().long()
        return {name: x.sort(0).values[ranks] for name, x in draws.items()}

    def get_extra_state(self) -> dict[str, Any]:
        return {"plate": self.plate, **self._learned.describe()} if self._ready else {}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """A guide that has not been called takes its layout from the state that it loads."""
        if state and not self._ready:
            self.plate = state["plate"]
            self.add_module("_population", Population.restore(state))

    def __getstate__(self) -> dict[str, Any]:
        # AutoGuide's own version takes the model away from the live guide.
        for weight in self.parameters():
            weight.__dict__.pop("unconstrained", None)
        return {**self.__dict__, "_model": (None,), "master": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "PopulationGuide":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(deepcopy(self.__getstate__(), memo), _model=self._model)
        return twin

    def _root(self) -> Callable[..., Any]:
        """The whole model: a part of an ``AutoGuideList`` is given only some of its sites."""
        return self.model if self.master is None else self.master().model


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class Substitute(Messenger):
    """Give a guide's sites their values as the model reaches them, in plates of shape ``outer``."""

    def __init__(
        self,
        guide: PopulationGuide,
        outer: tuple[int, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__()
        guide._announce()
        self.guide, self.population, self.outer = guide, guide._learned, outer
        self.data = covariates_of(args, kwargs, guide.covariates)
        self.shared = self.population.shared_values()
        self.indices: Tensor | None = None
        self.draw: Draw | None = None
        self.values: dict[str, Tensor] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] == self.guide.plate:
            self.indices = msg["value"]

    def _pyro_sample(self, msg: Message) -> None:
        site = self.population.sites.get(msg["name"])
        if site is None or msg["value"] is not None:
            return
        msg["infer"] = {**msg["infer"], "learned": True}
        if site.per_subject:
            value = self._of_subjects(site, msg)
        else:
            value = self.shared[site.name].reshape(site.layout)
        msg["value"] = self.values[site.name] = value

    def _of_subjects(self, site: Site, msg: Message) -> Tensor:
        frame = frame_of(msg, self.guide.plate or "")
        if frame is None:
            raise ValueError(
                f"Site {site.name!r} is no longer inside the plate {self.guide.plate!r}. The guide "
                "was set up for another model: make a new one."
            )
        if self.draw is None:
            copies, inputs = math.prod(self.outer), None
            if self.data is not None:
                rows = self.data if self.indices is None else self.data[self.indices]
                inputs = self.population.encoding.of_data(rows).repeat(copies, 1)
            self.draw = self.population.draw(copies * frame.size, inputs)
            msg["infer"]["log_weight"] = self.draw.log_weight
        return site.arrange(self.draw.values[site.name], self.outer, frame.size)


class _Finished(Exception):
    """The guide has drawn its last site, and needs no more of the model."""


class _PopulationDraw(Delta):
    def score_parts(self, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(
            "A population guide has no density, so an ELBO computed with it is not a bound and "
            "will collapse the population. Train it with LocalW2Loss, or use AutoNormal.",
            stacklevel=2,
        )
        return super().score_parts(*args, **kwargs)


class _GuideRun(Substitute):
    """Show the caller the guide's sites and the plates, and nothing else of the model."""

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self._follow_master(msg)
            return
        super()._pyro_sample(msg)
        if msg["name"] not in self.values:
            msg["stop"] = True
            return
        event_dim = self.population.sites[msg["name"]].event_dim
        msg["fn"] = _PopulationDraw(msg["value"], event_dim=event_dim)
        msg.update(value=None)
        if len(self.values) == len(self.population.sites):
            msg["continuation"] = _finish

    def _follow_master(self, msg: Message) -> None:
        if self.guide.master is None:
            return
        msg["stop"] = True
        plate = getattr(self.guide.master(), "plates", {}).get(msg["name"])
        if plate is not None and plate.size == msg["fn"].size and msg["value"] is None:
            msg["value"] = plate.indices


def _finish(msg: Message) -> None:
    raise _Finished
