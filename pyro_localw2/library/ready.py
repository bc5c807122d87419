"""`pk`: from a few words to a model."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from ..analysis.arguments import distinct_names
from ..data import Trajectories
from .models import Model
from .starts import Facts, facts_of, first_start
from .structures import (
    ABSORPTIONS,
    ACTIONS,
    ELIMINATIONS,
    NOISES,
    RESPONSES,
    Allometry,
    Effect,
    Structure,
)


def pk(
    data: Trajectories | None = None,
    *,
    absorption: str | None = None,
    compartments: int = 1,
    elimination: str = "linear",
    lag: bool = False,
    transits: int = 3,
    noise: str = "combined",
    vary: Iterable[str] | None = None,
    occasions: Iterable[str] = (),
    allometry: str | None = None,
    reference: float = 70.0,
    covariates: Mapping[str, Iterable[str]] | None = None,
    response: str | None = None,
    action: str | None = None,
    channel: str | None = None,
    start: Mapping[str, float] | None = None,
) -> Model:
    """A compartment model of concentrations, and of a response. See [its sites](library.md).

    Args:
        data: The study, which gives the starting values. By default the one that is fitted.
        absorption: ``"bolus"`` or ``"infusion"``, which both follow the table's RATE;
            ``"first-order"``, ``"zero-order"`` or ``"transit"``. By default first-order if the
            concentrations rise after a dose that is no infusion.
        compartments: 1, 2 or 3.
        elimination: ``"linear"``, ``"saturable"`` or ``"mixed"``.
        lag: Whether a dose starts to arrive after a lag.
        transits: How many transit compartments precede the depot.
        noise: ``"additive"``, ``"proportional"``, ``"combined"``, ``"log-normal"`` or ``"power"``.
        vary: The sites that differ between subjects. By default all but ``km``, ``f`` and a
            response's greatest effect.
        occasions: The sites that also differ between a subject's occasions.
        allometry: The covariate of size. Volumes are proportional to it, and flows to its power
            0.75.
        reference: The size at which the typical values hold.
        covariates: For each site, the covariates whose effects on it are estimated.
        response: ``"direct"``, ``"effect-compartment"`` or ``"turnover"``, for a second channel.
        action: ``"inhibits"`` or ``"stimulates"``; by default as the response moves. In a turnover
            that is of production, beside ``"inhibits loss"`` and ``"stimulates loss"``.
        channel: That of the concentration. By default the first.
        start: Starting values of your own, by site.
    """
    for name, value, known in (
        ("absorption", absorption or "bolus", ABSORPTIONS),
        ("compartments", compartments, (1, 2, 3)),
        ("elimination", elimination, ELIMINATIONS),
        ("transits", transits, range(1, 13)),
        ("noise", noise, NOISES),
        ("response", response or "direct", RESPONSES),
        ("action", action or "inhibits", ACTIONS[: 4 if response == "turnover" else 2]),
    ):
        if value not in known:
            raise ValueError(f"{name}={value!r} must be one of {list(known)}.")
    plain = Structure("bolus", int(compartments), elimination, bool(lag), int(transits))
    plain = replace(
        plain, noise=noise, response=response, occasions=tuple(distinct_names(occasions))
    )
    varying, links = None if vary is None else distinct_names(vary), dict(covariates or {})

    def build(data: Trajectories | None) -> Model:
        facts = Facts(Facts.channels[: 1 + bool(response)])
        facts = facts if data is None else facts_of(data, channel, bool(response))
        route = {"infusion": "bolus", None: usual_route(facts)}.get(absorption, absorption)
        direction = action or ("inhibits" if facts.falls else "stimulates")
        structure = replace(plain, absorption=str(route), mixed=len(facts.compartments) > 1)
        structure = replace(structure, action=direction)
        if reason := unsuited(structure, facts):
            raise ValueError(f"This model does not suit the data: {reason}.")
        sites = structure.parameters
        for name, given in ("vary", varying), ("occasions", plain.occasions), ("covariates", links):
            if unknown := [site for site in given or () if site not in sites]:
                raise ValueError(f"{name} names {unknown}, but this model's sites are {sites}.")
        if varying is not None:
            structure = replace(structure, shared=frozenset(sites) - {*varying})
        groups = (effects_of(data, site, x) for site in links for x in distinct_names(links[site]))
        structure = replace(
            structure,
            allometry=None if allometry is None else size_of(data, allometry, 0.75, reference),
            effects=tuple(x for effects in groups for x in effects),
        )
        values = first_start(structure, facts, data)
        signed = {x.name for x in structure.effects} | ({"e0"} if facts.signed else set())
        for site, x in (start or {}).items():
            if site not in values or not (math.isfinite(x) and (x > 0 or site in signed)):
                raise ValueError(f"start has {site}={x}. Give positive values for {list(values)}.")
        return Model(structure, facts, values | dict(start or {}))

    return cast(Model, _Pending(build)) if data is None else build(data)


class _Pending:
    """A model that takes its starts from the study that it is fitted to, or else first meets."""

    def __init__(self, build: Callable[[Trajectories | None], Model]) -> None:
        self._build, self._model, self._settled = build, build(None), False

    def for_study(self, data: Trajectories) -> Model:
        self._model = self._build(data)
        self._settled = data.values is not None
        return self._model

    def __call__(self, data: Trajectories) -> Any:
        return (self._model if self._settled else self.for_study(data))(data)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return repr(self._model)


def usual_route(facts: Facts) -> str:
    return "zero-order" if facts.modelled else "first-order" if facts.absorbed else "bolus"


def unsuited(structure: Structure, facts: Facts) -> str | None:
    if facts.modelled and structure.absorption != "zero-order":
        return "a RATE of -1 or -2 asks for zero-order absorption"
    if facts.infused and structure.absorption == "zero-order":
        return "the table states its own rates of infusion"
    if structure.mixed and "ka" not in structure.parameters:
        return "doses into both CMT 1 and CMT 2 need first-order or transit absorption"
    if structure.noise == "log-normal" and not facts.positive:
        return "log-normal noise cannot give a value of 0 or less"
    if structure.response == "turnover" and facts.signed:
        return "a turnover cannot give a response of 0 or less"
    if structure.response == "turnover" and "e0" in structure.occasions:
        return "a turnover's baseline cannot vary between occasions"
    return None


def _covariate(data: Trajectories, name: str) -> Any:
    if name not in data.covariates:
        raise ValueError(
            f"{name!r} is not among the data's covariates, {list(data.covariates)}. Name it in "
            "read_table(covariates=...)."
        )
    return data.covariates[name].cpu().double()


def size_of(
    data: Trajectories | None, name: str, power: float, reference: float | None = None
) -> Allometry:
    """By default at 70, unless the median is no adult's weight in kg."""
    if reference is not None and not 0 < reference < math.inf:
        raise ValueError(f"reference={reference!r} must be a positive size.")
    if data is not None:
        values = _covariate(data, name)
        if name in data.levels or values.min() <= 0:
            raise ValueError(
                f"Allometry needs a positive number for each subject: {name!r} is not."
            )
        middle = float(f"{values.quantile(0.5):.2g}")
        reference = reference or (70.0 if 40 <= middle <= 110 else middle)
    return Allometry(str(name), float(reference or 70), power)


def effects_of(data: Trajectories | None, site: str, name: str) -> list[Effect]:
    """One for each level but the commonest; a power of a positive number; or else a slope."""
    if data is None:
        return []
    values, name = _covariate(data, name), str(name)
    levels, counts = values.unique(return_counts=True)
    if name in data.levels or len(levels) <= 2:
        others = [x for x in levels.tolist() if x != levels[counts.argmax()]]
        labels = [data.levels[name][int(x)] if name in data.levels else x for x in others]
        plain = [getattr(x, "item", lambda x=x: x)() for x in labels]
        whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in plain]
        return [Effect(site, name, "level", x) for x in whole]
    middle = float(f"{values.quantile(0.5):.2g}")
    if values.min() > 0:
        return [Effect(site, name, "power", middle)]
    return [Effect(site, name, "linear", middle, float(f"{2 * values.std():.1g}"))]
