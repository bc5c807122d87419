"""Find a model's levels: sites outside its plate of rows, of which each row takes one member.

They are found from what the model does. Each member is spoiled in turn, and the rows that notice
are its own.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from ..._process import seeded
from ...model.observations import unwrapped
from ...model.observe import Measured, log_terms
from ...model.plates import Message, Nodes, frame_of, is_latent, is_measurement, is_occasion
from ...model.run import Model, Recorder, Run, Values

FEWEST = 5
"""A plate with fewer members, and with no shared value for their spread, is of fixed effects."""


class Level(NamedTuple):
    name: str
    """Of its innermost plate, or else after its first site."""
    sites: list[str]
    members: Tensor
    """Of each row; -1 where a row takes none."""
    size: int
    hierarchical: bool
    """Whether other values of the model place or spread it."""


class _Middling(Recorder):
    """A site with no given value takes one near its prior's median, which any model can run."""

    def _assign(self, msg: Message) -> None:
        super()._assign(msg)
        if is_latent(msg) and msg["value"] is None and not unwrapped(msg["fn"]).event_shape:
            msg["value"] = msg["fn"].sample((15,)).median(0).values


def by_member(site: Message, value: Tensor | None = None) -> Tensor:
    """``(members, ...)``: those of its plates, or else along its first axis."""
    return (site["value"] if value is None else value).flatten(
        0, max(len(site["fn"].batch_shape), 1) - 1
    )


def decoded(noticed: Callable[[Tensor], Tensor], count: int) -> Tensor | None:
    """Each row's member, from which rows notice a change of some; None if one has several."""
    members: Any = 0
    for bit in range(max(count - 1, 1).bit_length()):
        chosen = (torch.arange(count) >> bit & 1).bool()
        one, other = noticed(chosen), noticed(~chosen)
        if (one & other).any():
            return None
        members = members + (one.long() << bit)
    return torch.where(one | other, members, -1)


@dataclass(frozen=True, eq=False)
class Probe:
    model: Model
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    nodes: Nodes
    fewest: int = 2
    """Members of a level."""

    @staticmethod
    def of(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int = 0) -> "Probe":
        with seeded(seed), poutine.block(), torch.enable_grad():
            return Probe(model, args, kwargs, _Middling(None).record(model, args, kwargs))

    @property
    def latent(self) -> dict[str, Message]:
        return {k: x for k, x in self.nodes.items() if is_latent(x) and not is_occasion(x)}

    @property
    def observed(self) -> list[Message]:
        return [*filter(is_measurement, self.nodes.values())]

    def run(self, changes: Values) -> Nodes:
        values = {k: x["value"].detach() for k, x in self.nodes.items() if is_latent(x)} | changes
        with seeded(0), poutine.block(), torch.no_grad():
            return Recorder(None, values).record(self.model, self.args, self.kwargs)

    def groups(self, wanted: Callable[[Message], bool]) -> list[list[str]]:
        """Those of the sites that share their plates. A vector in none is a group of its own."""
        by_plates = dict[Any, list[str]]()
        for name, site in self.latent.items():
            if wanted(site) and site["value"].dim() and len(by_member(site)) >= self.fewest:
                by_plates.setdefault(plates_of(site) or name, []).append(name)
        return [*by_plates.values()]

    def levels(self, groups: list[list[str]], rows: Callable[[Nodes], Tensor]) -> list[Level]:
        """The groups of which each of the ``rows`` of a run takes at most one member."""
        levels = list[Level]()
        for names in groups:
            members, first = self.members(names, rows), self.nodes[names[0]]
            if members is None or len(members[members >= 0].unique()) < self.fewest:
                continue
            name = first["cond_indep_stack"][-1].name if plates_of(first) else f"{names[0]}_members"
            level = Level(name, names, members, len(by_member(first)), self._spread(names, rows))
            for index, twin in enumerate(levels):
                if twin.size == level.size and twin.members.equal(members):
                    both = twin.hierarchical or level.hierarchical
                    levels[index] = twin._replace(sites=twin.sites + names, hierarchical=both)
                    break
            else:
                levels.append(level)
        return levels

    def members(self, names: Sequence[str], rows: Callable[[Nodes], Tensor]) -> Tensor | None:
        """A NaN shows through a factor of 0, but spoils every row of a matrix product."""
        before, sites = rows(self.run({})), [self.nodes[name] for name in names]
        with seeded(1):
            others = [_another(site) for site in sites]
        blanks = [
            x if site["fn"].support.is_discrete else torch.nan * x
            for site, x in zip(sites, others, strict=True)
        ]
        for spoiled in (blanks, others):

            def noticed(chosen: Tensor, spoiled: list[Tensor] = spoiled) -> Tensor:
                changes = {}
                for site, new in zip(sites, spoiled, strict=True):
                    value = site["value"].detach().clone(memory_format=torch.contiguous_format)
                    by_member(site, value)[chosen] = by_member(site, new)[chosen]
                    changes[site["name"]] = value
                return _differ(rows(self.run(changes)), before)

            with suppress(Exception):  # whatever a model raises on a NaN
                if (members := decoded(noticed, len(by_member(sites[0])))) is not None:
                    return members
        return None

    def leans_on(self, name: str, others: Sequence[str]) -> bool:
        """Whether a site's prior changes with those sites."""
        with seeded(1):
            there = self.run({x: _another(self.nodes[x]) for x in others if x != name})[name]
        here = self.nodes[name]
        return bool(_differ(*(x["fn"].log_prob(x["value"]).detach() for x in (there, here))).any())

    def _spread(self, names: list[str], rows: Callable[[Nodes], Tensor]) -> bool:
        """As in ``Normal(0, tau)``; or in ``tau * z``, where a change of one undoes the other's."""
        others = [
            k for k, x in self.latent.items() if k not in names and x["value"].is_floating_point()
        ]
        before = rows(self.run({}))
        for site in (self.nodes[name] for name in names):
            if site["fn"].log_prob(site["value"].detach()).requires_grad or self.leans_on(
                site["name"], others
            ):
                return True
            if not site["value"].is_floating_point():
                continue
            wider = {site["name"]: 2 * site["value"]}
            effect = (rows(self.run(wider)) - before).nan_to_num(0, 0, 0).abs().max()
            for name, x in ((name, self.nodes[name]["value"]) for name in others):
                for undone in (x / 2, x / 4, x - 0.6931472, x - 1.3862944):
                    if (
                        rows(self.run(wider | {name: undone})) - before
                    ).abs().max() < 1e-3 * effect:
                        return True
        return False


def plates_of(site: Message) -> tuple[str, ...]:
    return tuple(sorted(frame.name for frame in site["cond_indep_stack"]))


def in_long_format(nodes: Nodes) -> Tensor:
    """The log density of every measured number, site after site."""
    sites = filter(is_measurement, nodes.values())
    return torch.cat([log_terms(unwrapped(x["fn"]), x["value"]).flatten() for x in sites])


def by_subjects(plate: str) -> Callable[[Nodes], Tensor]:
    """``(N, anything)``: the log densities of each subject's values, and of its own sites."""

    def rows(nodes: Nodes) -> Tensor:
        run = Run(nodes, (), plate, [])
        each = [torch.where(x.measured, x.log_terms()[0], 0.0).flatten(1) for x in run.sites]
        own = [run.by_subject(x, x["fn"].log_prob(x["value"]), 0)[0] for x in run.latent(True)]
        return torch.cat(each + own, 1)

    return rows


def level_of_subjects(
    probe: Probe, plate: str | None, kept: Callable[[Message], bool]
) -> Level | None:
    """The finest level, where the subjects are not the outermost plate of the observed sites."""
    observed = probe.observed
    if not observed or any(isinstance(unwrapped(x["fn"]), Measured) for x in observed):
        return None
    frames = observed[0]["cond_indep_stack"]
    if frames and any(frame_of(x, frames[0].name) for x in probe.latent.values()):
        # Patients in a plate within that of centres.
        nested = probe.groups(
            lambda x: (
                len(plates_of(x)) > 1
                and {*plates_of(x)} <= {*plates_of(observed[0])}
                and not kept(x)
            )
        )
        levels = [
            x
            for x in probe.levels(nested, in_long_format)
            if x.hierarchical and plate in (None, x.name)
        ]
    else:
        levels = probe.levels(probe.groups(lambda site: True), in_long_format)
        levels = [x for x in levels if x.name == plate or (plate is None and is_random(probe, x))]
    return max(levels, key=lambda x: x.size, default=None)


def only_level(probe: Probe, given: Container[str]) -> Level | None:
    """A stated model's subjects, however few: the largest plate whose values are not ``given``."""
    rows = {plate for site in probe.observed for plate in plates_of(site)}
    if not rows or any(rows & {*plates_of(site)} for site in probe.latent.values()):
        return None
    probe = replace(probe, fewest=1)
    groups = probe.groups(lambda site: bool(plates_of(site)) and site["name"] not in given)
    return max(probe.levels(groups, in_long_format), key=lambda x: x.size, default=None)


def is_random(probe: Probe, level: Level) -> bool:
    return level.hierarchical or (
        level.size >= FEWEST and bool(plates_of(probe.nodes[level.sites[0]]))
    )


def _another(site: Message) -> Tensor:
    """A value that differs in every member."""
    value = site["value"].detach()
    if not site["fn"].support.is_discrete:
        return site["fn"].sample().to(value)
    return (value == 0).to(value)


def _differ(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())
