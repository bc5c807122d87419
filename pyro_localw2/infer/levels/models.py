"""A model with levels, as one with a plate of subjects and with standard effects above them."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import LogNormal, Normal

from ..._process import ONE_AT_A_TIME, seeded
from ...model.decentring import follow, is_gaussian, standard_site
from ...model.observations import unwrapped
from ...model.params import scoped_params
from ...model.plates import Message, frame_of, is_kept, subject_plate
from ...model.run import Model
from ...model.subjects import Subjects
from ..memory.statistics import Statistics, anchored, habits_of
from .grouping import Table
from .structure import (
    Level,
    Probe,
    by_member,
    by_subjects,
    is_random,
    level_of_subjects,
    only_level,
    plates_of,
)

_MOST_EFFECTS = 3
_AS_FIXED = (
    "To make a site fixed effects, sample it outside any plate and with a constant prior, as in "
    "dist.Normal(0, 1).expand([n]).to_event(1)."
)


@dataclass(frozen=True)
class Levels:
    """Plain data, which is saved with a fit.

    Attributes:
        plate, own: The subjects' plate and sites, if the model is in long format.
        upper: The sites of the level above the subjects, each with its number of members.
        free: Those of them whose priors are constant, each with its location, its scale and whether
            it is log-normal. They get shared values for their median and SD.
        statistics: Those that a model in long format takes of its rows.
    """

    plate: str = ""
    own: list[str] = field(default_factory=list)
    upper: dict[str, int] = field(default_factory=dict)
    free: dict[str, tuple[Any, Any, bool]] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Multilevel:
    """It takes the arguments that `arranged` makes of the ``model``'s own."""

    model: Model
    levels: Levels

    def arranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not self.levels.own or isinstance(args[-1], Table):
            return args
        with ONE_AT_A_TIME, scoped_params():
            probe = Probe.of(anchored(self.model, self.levels.statistics), args, kwargs)
            return Table.of(probe, self.levels.plate, self.levels.own)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        priors = {}
        for name, (loc, scale, logarithm) in self.levels.free.items():
            loc, scale = torch.tensor(loc), torch.tensor(scale)
            kind = dist.LogNormal if logarithm else dist.Normal
            median = pyro.sample(f"{name}_median", kind(loc, scale).to_event())
            sd = pyro.sample(f"{name}_sd", dist.LogNormal(scale.log(), 1.0).to_event())
            priors[name] = kind(median.log() if logarithm else median, sd)
        with _Standardised(self.levels.upper, priors):
            if not self.levels.own:
                return self.model(*args, **kwargs)
            data, table = self.arranged(args, kwargs)
            return table(data)


class _Standardised(Messenger):
    """Each site of the upper level follows from a shared site of standard Normal etas."""

    def __init__(self, names: Container[str], priors: dict[str, Any]) -> None:
        super().__init__()
        self.names, self.priors = names, priors

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] not in self.names or msg["value"] is not None:
            return
        if (prior := self.priors.get(msg["name"])) is not None:
            msg["fn"] = prior.expand(msg["fn"].shape()).to_event(len(msg["fn"].event_shape))
        standard = standard_site(msg)
        follow(msg, _outside_plates(standard["name"], standard["fn"].to_event(), self))
        msg["infer"].pop("decentred")


def _outside_plates(name: str, fn: Any, messenger: Messenger) -> Tensor:
    """Sample a site that only the handlers around this messenger see."""
    stack = poutine.runtime._PYRO_STACK  # noqa: SLF001
    within = stack[stack.index(messenger) :]
    del stack[-len(within) :]
    try:
        return pyro.sample(name, fn)
    finally:
        stack.extend(within)


def levels_of(model: Any) -> Levels:
    return getattr(model, "levels", None) or Levels()


def arranged(model: Any, data: Any, kwargs: dict[str, Any]) -> Any:
    """The data of an analysis, as the model of a fit takes it."""
    if not levels_of(model).own:
        return data
    return model.arranged(data if isinstance(data, tuple) else (data,), kwargs)


def refuse_upper_level(model: Any, what: str) -> None:
    if upper := levels_of(model).upper:
        raise ValueError(
            f"{what} takes the subjects as independent, but the sites {[*upper]} tie them. "
            "Use the fit's own standard errors, or profile."
        )


def with_levels(
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plate: str | None = None,
    kept: Container[str] = (),
    stated: Container[str] | None = None,
) -> tuple[Model, tuple[Any, ...]]:
    """The model and its arguments: as they are, unless it picks random effects by index.

    ``stated`` are the sites whose values are given, if nothing is to be fitted.
    """
    if isinstance(model, Multilevel):
        return model, model.arranged(args, kwargs)
    with ONE_AT_A_TIME, seeded(0), scoped_params():
        try:
            probe = Probe.of(model, args, kwargs)
        except Exception:  # the fit says what is wrong with a model
            return model, args
        levels = Levels()
        finest = level_of_subjects(probe, plate, lambda site: is_kept(site, kept))
        if finest is None and stated is not None:
            finest = only_level(probe, stated)
        if finest:
            statistics = habits_of(model, Subjects.among(args), args, kwargs).statistics
            own = [name for name in probe.nodes if name in finest.sites]
            levels = Levels(finest.name, own, statistics=statistics)
            grouped = Multilevel(model, levels)
            args, plate = grouped.arranged(args, kwargs), finest.name
            probe = Probe.of(grouped, args, kwargs)
        upper = None
        with suppress(KeyError, IndexError, NotImplementedError):
            upper = _upper_level(probe, plate, bool(finest))
        if upper is not None:
            sites = [probe.nodes[name] for name in upper.sites]
            constant = [x for x in sites if not probe.leans_on(x["name"], [*probe.latent])]
            free = {x["name"]: _moments(x) for x in constant if _moments(x)}
            levels = replace(levels, upper=dict.fromkeys(upper.sites, upper.size), free=free)
    return (Multilevel(model, levels), args) if finest or upper else (model, args)


def _upper_level(probe: Probe, plate: str | None, long: bool) -> Level | None:
    """Or an error, where the subjects are not nested in one level."""
    try:
        plate = subject_plate(probe.nodes, plate)
    except ValueError:
        return None
    uppers = []
    for level in probe.levels(probe.groups(lambda x: not frame_of(x, plate)), by_subjects(plate)):
        highest = level.members.amax(1, keepdim=True)
        if ((level.members == highest) | (level.members < 0)).all():
            uppers += [level] * is_random(probe, level)
        elif level.hierarchical or (long and is_random(probe, level)):
            raise ValueError(
                f"The levels {plate!r} and {level.name!r} are crossed: a member of each meets "
                f"several of the other. Only nested levels can be fitted. {_AS_FIXED}"
            )
    if len(uppers) > 1:
        raise ValueError(
            f"The subjects of {plate!r} are in the levels {[x.name for x in uppers]}, and only one "
            f"level above them can be fitted. {_AS_FIXED}"
        )
    for level in uppers:
        sites = [probe.nodes[name] for name in level.sites]
        size = sum(by_member(x)[0].numel() for x in sites)
        if size > _MOST_EFFECTS or not all(is_gaussian(x["fn"]) for x in sites):
            raise ValueError(
                f"The level {level.name!r}, above the subjects, may have up to {_MOST_EFFECTS} "
                f"Normal or log-normal effects in each member, but has {level.sites}. {_AS_FIXED}"
            )
    return uppers[0] if uppers else None


def _moments(site: Message) -> Any:
    """Of a prior that is the same for all members, and that no param is in."""
    base = unwrapped(site["fn"])
    if not isinstance(base, Normal | LogNormal) or not plates_of(site):
        return None
    loc, scale = (by_member(site, x.expand(site["value"].shape)) for x in (base.loc, base.scale))
    if (
        loc.requires_grad
        or scale.requires_grad
        or (loc != loc[0]).any()
        or (scale != scale[0]).any()
    ):
        return None
    return loc[0].tolist(), scale[0].tolist(), isinstance(base, LogNormal)
