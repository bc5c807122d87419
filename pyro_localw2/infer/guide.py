"""What all population guides share: a population, shown to Pyro as a guide."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer.autoguide import AutoGuide, AutoGuideList
from pyro.poutine.runtime import get_plates
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._process import seeded
from ..model.decentring import eta_of, is_gaussian
from ..model.plates import Message, is_kept, is_latent
from ..model.run import Recorder
from ..model.subjects import Subjects
from ..model.survey import Survey, check_supports, survey, with_covariates, with_hyperparameters
from ..population.covariates import Encoding, covariates_of
from ..population.even import Even
from ..population.learned import source_of
from ..population.population import SUMMARY_DRAWS, Population
from .levels.models import Multilevel, levels_of, with_levels
from .memory.study import Memory


class PopulationGuide(AutoGuide):
    """A guide that draws every subject's parameters afresh from one learned population.

    It takes its plates from the model itself, by running it as far as the last latent site, so
    it follows any number of subjects and any subsampling.
    """

    memory: Memory | None = None
    """Of the study that it was trained on."""
    _probed = False
    standardised: Sequence[str] = ()
    """Sites that follow the model's own location and scale, so that only an eta is learned."""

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
        self.options, self.plate = options, plate
        self.keep_prior, self.covariates = _names(keep_prior), _names(covariates)
        self.model_params: dict[str, Tensor] = {}
        """The model's params that go with the population, from which `fit` continues."""

    @property
    def population(self) -> Population:
        if not self.ready:
            raise RuntimeError(
                f"This {type(self).__name__} has not seen its model's data yet. Train it first, or "
                "call it once with the model's arguments."
            )
        # Reading a submodule as an attribute would let the param store swap its weights.
        return self._modules["_population"]  # type: ignore[return-value]

    @property
    def ready(self) -> bool:
        return "_population" in self._modules

    def adopt(self, population: Population) -> None:
        self.options, self.covariates = population.options, list(population.encoding.columns)
        self.add_module("_population", population)

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Look at the model and start the population at its prior, unless that is done."""
        if self.ready:
            return
        self._name_levels(args, kwargs)
        surveyed = self._survey(args, kwargs)
        latent = [name for name, site in surveyed.nodes.items() if is_latent(site)]
        if unknown := [name for name in self.keep_prior if name not in latent]:
            raise ValueError(f"keep_prior names {unknown}, but the latent sites are {latent}.")
        check_supports(surveyed)
        self.plate = surveyed.plate
        if names := [*self.standardised, *([] if self.covariates else with_covariates(surveyed))]:
            etas = [eta_of(name) for name in names if is_gaussian(surveyed.nodes[name]["fn"])]
            self.keep_prior += [name for name in names if eta_of(name) not in etas]
            surveyed = self._survey(args, kwargs, etas)
        self.memory = self.memory or Memory.of(self._root(), Subjects.among(args), args, kwargs)
        table = covariates_of(args, kwargs, self.covariates)
        encoding = Encoding.of(table, self.covariates, self.options.get("covariates", {}))
        values = [surveyed.nodes[site.name]["value"] for site in surveyed.sites]
        like = next((value for value in values if value.is_floating_point()), torch.empty(0))
        self.adopt(Population(surveyed.sites, encoding, self.options).to(like.device, like.dtype))

    def follow_levels(self, model: Any, args: Any, kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """The model and its arguments with a plate of subjects, of which this becomes the guide."""
        if self.ready and not levels_of(self.model).own and not levels_of(self.model).upper:
            return model, args
        model = self.model if self.ready else model
        leveled, args = with_levels(model, args, kwargs, self.plate, self.keep_prior)
        if isinstance(leveled, Multilevel):
            self._model, self.plate = (leveled,), leveled.levels.plate or self.plate
        self._probed = True
        return leveled, args

    def _name_levels(self, args: Any, kwargs: Any) -> None:
        if self._probed or self.master is not None or isinstance(self.model, Multilevel):
            return
        levels = levels_of(with_levels(self.model, args, kwargs, self.plate, self.keep_prior)[0])
        if names := [*levels.own, *levels.upper]:
            warnings.warn(
                f"The sites {names} are random effects that rows pick by index. Plain SVI gives "
                "each member one value, as a fixed effect. Use fit, which learns the population.",
                stacklevel=4,
            )

    def follow_hyperparameters(self, *args: Any, **kwargs: Any) -> None:
        """Let shared values place the sites whose priors they are in, as their own priors need."""
        self.standardised = with_hyperparameters(self._survey(args, kwargs))
        if self.ready and {*self.standardised} & {*self.population.sites}:
            del self._modules["_population"]

    def _survey(self, args: Any, kwargs: Any, etas: Sequence[str] = ()) -> Survey:
        visible = None
        if self.master is not None:
            with poutine.block(), torch.no_grad():
                visible = Recorder(None).record(self.model, args, kwargs)

        def learned(site: Message) -> bool:
            shown = visible is None or site["name"] in (*visible, *map(eta_of, visible))
            return shown and not is_kept(site, self.keep_prior)

        return survey(self._root(), args, kwargs, self.plate, learned, etas)

    def announce(self) -> list[Tensor]:
        """Show the weights to ``SVI``. They replace whatever the param store has by that name."""
        store, weights = pyro.get_param_store(), dict(self.population.named_parameters())
        for name, weight in weights.items():
            name = f"{self._pyro_name}.{name}"
            if name in store and store[name] is not weight:
                del store[name]
            if not pyro.settings.get("module_local_params"):
                pyro.param(name, weight)
        return list(weights.values())

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self.prepare(*args, **kwargs)
        self.announce()
        frames = [frame for frame in get_plates() if frame.vectorized]
        outer = [1] * -min((frame.dim or 0 for frame in frames), default=0)
        for frame in frames:
            outer[frame.dim or 0] = frame.size
        values = source_of([self.population], covariates_of(args, kwargs, self.covariates))
        run = _GuideRun(self, *values, tuple(outer))
        if self.population.sites:
            with suppress(_Finished):
                run.record(self._root(), args, kwargs)
        return run.values

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's median over the population, in the shape of one subject's value."""
        return {name: x[0] for name, x in self.quantiles([0.5], *args, **kwargs).items()}

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's quantiles over the population, along a new first axis."""
        if args or kwargs:
            self.prepare(*args, **kwargs)
        with seeded(0):
            draws = self.population.sample(SUMMARY_DRAWS, even=Even(SUMMARY_DRAWS))
        ranks = (torch.as_tensor(quantiles) * (SUMMARY_DRAWS - 1)).round().long()
        return {name: x.sort(0).values[ranks] for name, x in draws.items()}

    def get_extra_state(self) -> dict[str, Any]:
        return {"plate": self.plate, **self.population.describe()} if self.ready else {}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """A guide takes its layout from the state that it loads."""
        if state and self.ready:
            if state.get("shape") != self.population.describe()["shape"]:
                self.population.take_form(state.get("shape"))
        elif state:
            self.plate = state["plate"]
            self.adopt(Population.restore(state))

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


def population_guides(guide: Any) -> list[PopulationGuide]:
    """The guide itself, or those of its parts, that hold a population."""
    if isinstance(guide, AutoGuideList):
        return [inner for part in guide for inner in population_guides(part)]
    return [guide] if isinstance(guide, PopulationGuide) else []


def only_populations(guide: Any) -> bool:
    if isinstance(guide, AutoGuideList):
        return all(map(only_populations, guide))
    return isinstance(guide, PopulationGuide)


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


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


class _GuideRun(Recorder):
    """Show the caller the guide's sites and the plates, and nothing else of the model."""

    def __init__(self, guide: PopulationGuide, *given: Any) -> None:
        super().__init__(guide.plate, *given)
        self.guide = guide
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self._follow_master(msg)
            return
        sites, open_site = self.guide.population.sites, msg["value"] is None
        super()._pyro_sample(msg)
        if not open_site or not (own := sites.get(msg["name"], sites.get(eta_of(msg["name"])))):
            msg["stop"] = True
            return
        self.values[msg["name"]] = msg["value"]
        msg["infer"].pop("_deterministic", None)
        draw = _PopulationDraw(msg["value"], event_dim=own.event_dim)
        msg.update(fn=draw, value=None, is_observed=False)
        if len(self.values) == len(sites):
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
