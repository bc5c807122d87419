"""What a table says of itself before any fit, and the starting values that follow, in its units."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..data import Trajectories
from ..data.clocks import doses_before
from ..dynamics import solve_ode
from .structures import Structure

_SUBJECTS = 64


@dataclass(frozen=True)
class Facts:
    """Of a study. The defaults are those of a design, in hours and litres."""

    channels: tuple[str, ...] = ("y", "response")
    """The concentration, and then any others."""
    texts: tuple[str, ...] = ()
    """The covariates that have levels."""
    compartments: tuple[int, ...] = (0,)
    """Those that the table doses."""
    infused: bool = False
    modelled: bool = False
    """Whether the table leaves a rate or a duration to the model."""
    absorbed: bool = True
    """Whether first-order absorption fits the pooled values better than a bolus."""
    k: float = 0.1
    v: tuple[float, float] = (50.0, 50.0)
    """Of the pooled values, under a bolus and under absorption."""
    gain: float = 10.0
    """``ka / k``."""
    bolus_k: float = 0.1
    level: float = 1.0
    """The upper quartile of the concentrations."""
    least: float = 1e-14
    """The smallest size of one that is not 0."""
    zeros: bool = False
    positive: bool = True
    baseline: float = 100.0
    swing: float = 50.0
    """The response's range."""
    falls: bool = True
    signed: bool = False
    """Whether the response reaches 0."""


def facts_of(data: Trajectories, channel: str | None, responds: bool) -> Facts:
    if not isinstance(data, Trajectories):
        raise TypeError(
            f"Expected Trajectories, as read_table gives, but got {type(data).__name__}."
        )
    doses = data.doses
    if doses is None or not (given := (doses.amounts > 0) | (doses.rate > 0)).any():
        raise ValueError(
            "The library's models need doses, and these data have none. Give the table a column "
            "AMT, or name its own with rename={'Dose': 'AMT'}."
        )
    compartments = tuple(doses.compartment[given].unique().tolist())
    if len(compartments) > 1 and compartments != (0, 1):
        raise ValueError(
            f"Doses enter CMT {[x + 1 for x in compartments]}. The library takes one compartment, "
            "or absorbed doses in CMT 1 beside intravenous ones in CMT 2. Number them so."
        )
    names = data.channels or Facts.channels[: 1 + responds]
    if (channel is not None and channel not in names) or len(names) <= responds:
        wanted = "a response" if channel in (None, *names) else repr(channel)
        raise ValueError(f"The channels are {list(names)}, so there is none for {wanted}.")
    rates = doses.rate[given & (doses.compartment == compartments[0])]
    facts = Facts(
        tuple(sorted(names, key=lambda name: name != channel)),
        tuple(data.levels),
        compartments,
        infused=bool((rates > 0).any()),
        modelled=bool((rates < 0).any()),
        absorbed=not (rates > 0).any(),
    )
    if data.values is None:
        return facts
    level, *others = (data.values[..., names.index(x)].cpu().double() for x in facts.channels)
    seen = level[~level.isnan()]
    if (seen > 0).sum() < 3:
        raise ValueError(
            f"Channel {facts.channels[0]!r} has {int((seen > 0).sum())} positive values, too few "
            "for a model of concentrations. If they are logarithms, give the values themselves."
        )
    facts = replace(
        facts,
        level=float(seen[seen > 0].quantile(0.75)),
        least=float(seen[seen != 0].abs().min()),
        zeros=bool((seen == 0).any()),
        positive=bool((seen > 0).all()),
    )
    facts = replace(facts, **_pooled(data, level, facts))
    return replace(facts, **_of_response(others[0])) if responds else facts


def _one_compartment(t: Tensor, state: Tensor, ka: Tensor, k: Tensor) -> list[Tensor]:
    return [-ka * state[0], ka * state[0] - k * state[1]]


@torch.no_grad()
def _pooled(data: Trajectories, level: Tensor, facts: Facts) -> dict[str, Any]:
    """The best of a grid of one-compartment models, for some subjects' values taken together."""
    rows = (level > 0).any(1).nonzero()[:, 0]
    rows = rows[:: math.ceil(len(rows) / _SUBJECTS)]
    data, level = data[rows].to("cpu"), level[rows]
    assert data.doses is not None
    count, since = doses_before(data)
    seen = (level > 0) & (count > 0) & (since >= 0)
    if not (since[seen] > 0).any():
        raise ValueError(
            "No positive concentration follows a dose of the same subject. Check the columns "
            "ID, TIME and AMT."
        )
    span = float(since[seen].max())
    k = torch.logspace(-1.5, 2, 29, dtype=torch.float64)[:, None, None] / span
    gains = torch.tensor([1e6, 2, 4, 8, 16, 32, 64, 128], dtype=torch.float64)[:, None]
    doses, into = data.doses, data.doses.compartment
    into = into if len(facts.compartments) > 1 else torch.zeros_like(into)
    doses = replace(doses, rate=doses.rate.clamp(min=0), switch=0 * into, compartment=into)
    direct = replace(doses, compartment=torch.ones_like(into))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a steady state that a slow rate never reaches
        amounts = [
            solve_ode(_one_compartment, torch.zeros(2), data.times, args=(k * x, k), doses=given)
            for x, given in ((gains[1:2], direct), (gains[1:], doses))
        ]
    curves = torch.cat([x.expand(-1, -1, len(data), -1, -1) for x in amounts], 1)[..., 1][..., seen]
    volumes = (curves / level[seen]).median(-1).values.clamp(min=1e-300)
    scale = facts.level / 20  # below which an error counts as an absolute one
    misfit = ((curves / volumes[..., None] / scale).asinh() - (level[seen] / scale).asinh()).abs()
    misfit = misfit.mean(-1).nan_to_num(torch.inf)
    bolus = misfit[:, 0].argmin()
    row, column = divmod(int(misfit[:, 1:].argmin()), len(gains) - 1)
    rises = bool(misfit[row, column + 1] < 0.97 * misfit[bolus, 0])
    return {
        "absorbed": len(facts.compartments) > 1 or (facts.absorbed and rises),
        "k": float(k[row]),
        "bolus_k": float(k[bolus]),
        "gain": float(gains[column + 1]),
        "v": (float(volumes[bolus, 0]), float(volumes[row, column + 1])),
    }


def _of_response(values: Tensor) -> dict[str, Any]:
    seen = ~values.isnan()
    first = values.gather(1, seen.byte().argmax(1, keepdim=True)).nanmedian()
    low, high = values[seen].quantile(values.new_tensor([0.05, 0.95]))
    return {
        "baseline": float(first),
        "swing": float(high - low) or 1.0,
        "falls": bool(first - low > high - first),
        "signed": bool(low <= 0),
    }


def first_start(structure: Structure, facts: Facts, data: Trajectories | None) -> dict[str, float]:
    """From the pooled values, by way of the plainest model with the same route."""
    absorbed = structure.absorption != "bolus"
    k, v = (facts.k if absorbed else facts.bolus_k), facts.v[absorbed]
    plain = Structure("first-order" if absorbed else "bolus", noise="")
    return next_start(structure, facts, data, plain, {"cl": k * v, "v": v, "ka": facts.gain * k})


def next_start(
    structure: Structure,
    facts: Facts,
    data: Trajectories | None,
    parent: Structure,
    values: Mapping[str, float],
) -> dict[str, float]:
    """Values at which a model predicts much as its ``parent`` does at its own ``values``."""
    start, level = dict(values), facts.level
    cl = start.get("cl", 0) + start.get("vmax", 0) / (start.get("km", 0) + level / 2)
    if parent.elimination != structure.elimination:
        share, km = (0.5, level / 2) if structure.elimination == "mixed" else (1.0, level)
        start |= {"cl": share * cl, "vmax": share * cl * (km + level / 2), "km": km}
    if structure.compartments > parent.compartments == 1:
        start |= {"v": 0.65 * start["v"], "v2": 0.7 * start["v"], "q": cl}
    if structure.compartments == 3 > parent.compartments:
        start |= {"v2": 0.6 * start["v2"], "v3": 0.8 * start["v2"], "q2": min(start["q"], cl) / 6}
    if structure.compartments < parent.compartments:
        kept, lost = ("v2", "v3") if structure.compartments == 2 else ("v", "v2")
        start[kept] += start[lost] / 2
    if (structure.absorption, structure.lag) != (parent.absorption, parent.lag):
        # The mean time of absorption is shared out anew.
        mean = 1 / start.get("ka", math.inf) + start.get("duration", 0) / 2
        mean = (mean + start.get("mtt", 0) + start.get("lag", 0)) or 1 / (facts.gain * facts.k)
        lag = start.get("lag", mean / 4) if structure.lag else 0.0
        rest = max(mean - lag, mean / 10)
        ka = (2 if structure.absorption == "transit" else 1) / rest
        start |= {"lag": lag, "ka": ka, "mtt": rest / 2, "duration": 1.7 * rest}
    if structure.noise != parent.noise:
        additive, share = start.get("additive", 0), start.get("proportional", 0)
        share = math.hypot(share, start.get("log_noise", 0), additive / level) or 0.2
        additive = share * level / (1.5 if structure.noise == "additive" else 20)
        start |= {"additive": additive, "proportional": share, "log_noise": share, "power": 1.0}
    elif structure.noise == "combined":  # a part that is near 0 would stay there
        start["additive"] = max(start["additive"], facts.least / 20)
        start["proportional"] = max(start["proportional"], 0.03)
    if structure.allometry != parent.allometry and data is not None:
        for site in structure.parameters:
            for model, sign in ((parent, 1), (structure, -1)):
                if (size := model.allometry) and site in start:
                    typical = float(data.covariates[size.covariate].median()) / size.reference
                    start[site] *= typical ** (sign * model.power_of(site))
    k, base = cl / start["v"], abs(facts.baseline) or facts.swing
    defaults = {"f": 0.7, "e0": facts.baseline, "emax": 1.3 * facts.swing, "ec50": level / 3}
    defaults |= {"imax": 0.8, "smax": 2 * facts.swing / base, "ke0": 3 * k, "kout": 3 * k}
    defaults |= {"response_noise": facts.swing / 10}
    start = defaults | dict.fromkeys((x.name for x in structure.effects), 0.0) | start
    names = structure.parameters + structure.noises + [x.name for x in structure.effects]
    return {name: float(f"{start[name]:.3g}") for name in names}
