"""The Pyro model of a control stream."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ...compiler.expression import ONE, ZERO, Expr, dot, equal, in_order, load, reading, where
from ...data import Trajectories
from ...data.start import start_of, with_start
from ...dynamics import solve_ode
from ...dynamics.occasions import ByOccasion
from ...model.observe import observe
from ..formulas import (
    TIME,
    Formulas,
    RightHandSide,
    Values,
    leaves,
    name_of,
    number,
    stacked,
    under_a_branch,
)
from ..limits import check_size
from .noise import Correlated, Penalised, Stated
from .observations import VALUE, Channel
from .parameters import Parameters, site
from .priors import Prior
from .records import SUBPOPULATION

if TYPE_CHECKING:
    from pandas import Series

    from ...infer import Fit

_LEAST_VARIANCE = 1e-30


class Modifier(NamedTuple):
    """A lag, bioavailability, rate or duration."""

    values: list[Expr]
    which: Expr | None
    """The index of each dose's value, if there are several."""


class Compartments:
    """``modifiers`` maps an argument of `solve_ode` and a state's index to its value."""

    def __init__(
        self,
        states: Sequence[Expr],
        rates: Sequence[Expr],
        initial: Sequence[Expr],
        modifiers: Mapping[tuple[str, int], Modifier],
    ) -> None:
        self.varying = leaves(rates, "varying")
        # What holds still is worked out once, and not in every step. The solver takes no NaN.
        branches = [x for x in under_a_branch(rates) if x.operands]
        moving = reading(rates, [TIME, *states, *self.varying, *branches])
        held = [x for node in in_order(rates) if node in moving for x in node.operands] + [*rates]
        held = [x for x in dict.fromkeys(held) if x not in moving and x.op != "constant"]
        self.rhs = RightHandSide(rates, states, held + self.varying)
        self.inputs = Formulas(
            [*initial, *(x for modifier in modifiers.values() for x in modifier.values), *held]
        )
        self.states, self.modifiers = list(states), modifiers

    def solve(self, data: Trajectories, values: Values, times: Tensor) -> dict[Expr, Tensor]:
        inputs = iter(self.inputs(values))
        initial = stacked([next(inputs) for _ in self.states]).to(data.times.device)
        options: dict[str, Any] = {}
        for (argument, index), (formulas, which) in self.modifiers.items():
            by_kind = tuple(next(inputs) for _ in formulas)
            value = which and ByOccasion(by_kind, _item(data.varying, which), data.times)
            options.setdefault(argument, {})[index] = value or by_kind[0]
        args = [*inputs, *(_item(data.varying, leaf) for leaf in self.varying)]
        options = {"doses": data.doses, **options} if data.doses is not None else {}
        path = solve_ode(self.rhs, initial, times, args=args, compiled=True, **options)
        return dict(zip(self.states, path.unbind(-1), strict=True))


def _item(items: Mapping[str, Any], leaf: Expr) -> Any:
    if name_of(leaf) not in items:
        raise ValueError(
            f"The model reads {name_of(leaf)!r}, which is not among the data's "
            f"{'covariates' if leaf.value[0] == 'covariate' else 'varying'}: {list(items)}. Make "
            "a design from the stream's data, with data.replace(...)."
        )
    return items[name_of(leaf)]


def _at_value(formulas: Formulas, known: Values, leaf: Expr, value: Tensor) -> Tensor:
    return formulas({**known, leaf: value})[0]


def final_estimates(path: Path) -> dict[str, float]:
    """The last row of estimates in an ``.ext``, by names such as ``THETA(1)``."""
    check_size(path, 200)
    text, names, estimates = path.read_text(errors="replace"), list[str](), {}
    for line in re.findall(r"(?m)^[ \t]*(?:ITERATION|-1000000000)\b.*", text):
        first, *cells = re.findall(r"\w+\(\d+,\d+\)|[^\s,]+", line)
        if first == "ITERATION":
            names = [re.sub(r"^THETA(\d+)", r"THETA(\1)", x) for x in cells]
        else:
            estimates = dict(zip(names, map(float, cells), strict=False))
    if not estimates:
        raise ValueError(f"{path.name} has no final estimates, the row -1000000000 of an .ext.")
    mirrored = {re.sub(r"(\d+),(\d+)", r"\2,\1", k): x for k, x in estimates.items()}
    return mirrored | estimates


def _diagonal(name: str) -> list[str]:
    """The two variances that go with an element. A THETA stands for both."""
    return [re.sub(r"(\d+),(\d+)", both, name) for both in (r"\1,\1", r"\2,\2")]


def _normal(moments: Sequence[Tensor], like: Tensor) -> dist.Normal:
    mean, sd = moments
    return dist.Normal(mean.to(like), sd.to(like))


def _measured(channel: str) -> Expr:
    return load("mask", channel)


def _guarded(name: str, channel: Channel) -> list[Expr]:
    """Its mean and SD, or its log-likelihood. A time that only pads a row may have none."""
    if channel.loadings is None:
        return [where(where(_measured(name), ONE, abs(channel.y) < 1e300), channel.y, ZERO)]
    mean, sd = channel.y, (dot(channel.loadings, channel.loadings) + _LEAST_VARIANCE) ** 0.5
    used = where(_measured(name), ONE, equal((mean + sd) - (mean + sd), ZERO))
    return [where(used, mean, ZERO), where(used, sd, ONE)]


def _root(channels: Mapping[str, Channel], together: Expr) -> list[Expr]:
    """The rows of the Cholesky factor of the channels' covariance, among those measured."""
    rows: dict[str, list[Expr]] = {}
    for name, channel in channels.items():
        row = list[Expr]()
        for other, earlier in rows.items():
            covariance = dot(channel.loadings or [], channels[other].loadings or [])
            both = together * _measured(name) * _measured(other)
            row.append((where(both, covariance, ZERO) - dot(row, earlier)) / earlier[-1])
        rows[name] = [*row, (_guarded(name, channel)[1] ** 2 - dot(row, row)) ** 0.5]
    return [x for row in rows.values() for x in row]


@dataclass(frozen=True)
class Sites:
    shared: dict[Expr, Prior]
    freed: dict[Expr, Prior]
    shares: Formulas
    """Of the subpopulations, if there is a mixture."""
    etas: dict[Expr, Formulas]
    """The mean and SD of each, given the sites before it."""
    occasions: dict[Expr, int]
    derived: dict[str, Formulas]
    named: dict[str, Formulas]
    """Each THETA and each element of OMEGA and SIGMA."""
    starts: dict[Expr, float]
    parameters: Parameters
    log_priors: dict[Expr, Formulas]
    """Of the shared sites, if there is a ``$PRIOR``."""


class StreamModel:
    """A Pyro model of `Trajectories`. Get one from `read_nonmem`."""

    as_written = True
    """Its likelihood is NONMEM's, so its noise gets no broad component."""
    priors = False
    """Whether its estimation uses ``$PRIOR``, which ``fit(..., priors=True)`` then does."""
    planned = False
    """Whether its data are a design, with nothing to fit."""

    def __init__(
        self,
        sites: Sites,
        compartments: Compartments | None,
        channels: Mapping[str, Channel],
        together: Expr,
        earlier: Mapping[Expr, tuple[Expr, Expr]],
        summary: str,
    ) -> None:
        """``earlier`` gives the state and the time of each amount at an earlier record."""
        self._sites, self._compartments, self._summary = sites, compartments, summary
        self._channels = {name: Formulas(_guarded(name, x)) for name, x in channels.items()}
        self._outcomes = {name: x.outcomes for name, x in channels.items() if x.loadings is None}
        self._normal = {name: x for name, x in channels.items() if x.loadings}
        self._root = Formulas([] if together is ZERO else _root(self._normal, together))
        self._earlier = {leaf: (state, Formulas([x])) for leaf, (state, x) in earlier.items()}
        parts = [*self._channels.values(), *sites.derived.values(), sites.shares, self._root]
        parts += [compartments.inputs] if compartments else []
        outputs = [x for part in parts for x in part.outputs] + [x for _, x in earlier.values()]
        self._covariates, self._varying = (leaves(outputs, x) for x in ("covariate", "varying"))

    @property
    def etas(self) -> list[str]:
        """The sites that keep the Gaussian distribution of the stream."""
        return list(map(name_of, self._sites.etas))

    def __call__(self, data: Trajectories) -> None:
        sites, like = self._sites, data.times if data.values is None else data.values

        def sample(leaf: Expr, prior: Any, infer: Any = None) -> None:
            values[leaf] = pyro.sample(name_of(leaf), prior, infer=infer).double()

        values = self._design(data)
        for leaf, prior in sites.shared.items():
            start, log = prior.like(like), sites.log_priors.get(leaf)
            sample(leaf, Penalised(start, partial(_at_value, log, values, leaf)) if log else start)
        with pyro.plate("subjects", len(data)):
            for leaf, prior in sites.freed.items():
                sample(leaf, prior.like(like))
            if sites.shares.outputs:
                shares = stacked(sites.shares(values)).to(like)
                sample(SUBPOPULATION, dist.Categorical(shares), {"keep_prior": True})
            for leaf, moments in sites.etas.items():
                occasion = sites.occasions.get(leaf)
                infer = {"keep_prior": True} if occasion is None else {"occasion": occasion}
                sample(leaf, _normal(moments(values), like), infer)
            for name, formula in sites.derived.items():
                pyro.deterministic(name, formula(values)[0].to(like), event_dim=0)
            self._observe(data, self._known(data, values), like)

    def _observe(self, data: Trajectories, known: Values, like: Tensor) -> None:
        names = self._names(data)
        if normal := [x for x, channel in names.items() if channel in self._normal]:
            moments = [self._channels[names[x]](known) for x in normal]
            noise: Any = _normal([stacked(x) for x in zip(*moments, strict=True)], like)
            if self._root.outputs:
                if [names[x] for x in normal] != list(self._normal):
                    raise ValueError(f"With L2, the channels must be {list(self._normal)}.")
                entries = iter(self._root(known))
                root = [[next(entries).to(like) for _ in range(i + 1)] for i in range(len(normal))]
                noise = Correlated([mean.to(like) for mean, _ in moments], root)
            observe("Y", noise, data, channel=normal if self._outcomes else None)
        for name in (x for x in names if x not in normal):
            formulas = self._channels[names[name]]
            shapes = [known[x].shape for x in formulas.leaves if x is not VALUE]
            shape = torch.broadcast_shapes(data.mask.shape[:2], *shapes)
            log = partial(_at_value, formulas, known, VALUE)
            stated = Stated(log, like.new_tensor(self._outcomes[names[name]]), shape)
            observe(f"Y at {name}" if len(names) > 1 else "Y", stated, data, channel=name)

    def predict(self, data: Trajectories, **values: Any) -> dist.Normal:
        """The distribution of the measurements, ``(..., N, T, D)``, at given values of the sites.

        By default these are the initial estimates, and each ETA is 0. Where Y is a likelihood, the
        mean is that of the measured value, as NONMEM's PRED is, and there is no SD.
        """
        starts = self._sites.starts
        if unknown := [name for name in values if site(name) not in starts]:
            raise ValueError(f"{unknown} are not among the sites, {list(map(name_of, starts))}.")
        given = starts | {site(name): x for name, x in values.items()}
        inputs = {leaf: torch.as_tensor(x, dtype=torch.float64) for leaf, x in given.items()}
        known, moments = self._known(data, inputs | self._design(data)), []
        for index, name in enumerate(self._names(data).values()):
            value = number(torch.nan) if data.values is None else data.values[..., index].double()
            outputs = self._channels[name]({**known, VALUE: value})
            moments += outputs if name in self._normal else [outputs[0].exp(), number(torch.nan)]
        mean, sd = stacked(moments).unflatten(-1, (-1, 2)).unbind(-1)
        return dist.Normal(mean, sd, validate_args=False)

    def parameters(self, fit: "Fit | None" = None) -> "Series":
        """Each THETA, variance and covariance, the fixed ones too: as fitted, or as written."""
        import pandas as pd

        values = {leaf: number(x) for leaf, x in self._sites.starts.items()}
        if fit is not None:
            values |= {site(name): number(x) for name, x in fit.summary()["median"].items()}
        return pd.Series({name: float(x(values)[0]) for name, x in self._sites.named.items()})

    def values_from(self, path: str | os.PathLike[str]) -> dict[str, float]:
        """The shared sites at the final estimates of an ``.ext``, for `from_model` or `predict`."""
        estimates, parameters = final_estimates(Path(path).expanduser()), self._sites.parameters
        problem = f"{Path(path).name} does not go with this stream"
        try:
            values = parameters.sites_at(estimates)
        except (KeyError, np.linalg.LinAlgError) as error:
            raise ValueError(f"{problem}: it lacks {error}, or a block is no covariance.") from None
        given = {leaf: number(x) for leaf, x in values.items()}
        for name, value in estimates.items():
            implied = float(Formulas([parameters.known.get(name, ZERO)])(given)[0])
            sizes = [abs(estimates.get(x, 0)) for x in _diagonal(name)]
            counts = name in parameters.known or ("(" in name and not parameters.informed)
            if counts and not abs(implied - value) <= 1e-3 * np.sqrt(np.prod(sizes)):
                raise ValueError(f"{problem}: it has {name} = {value:g}, in place of {implied:g}.")
        return {name_of(leaf): values[leaf] for leaf in self._sites.shared}

    def _design(self, data: Trajectories) -> dict[Expr, Tensor]:
        return {leaf: _item(data.covariates, leaf).double() for leaf in self._covariates}

    def _names(self, data: Trajectories) -> dict[str, str]:
        """For each of the data's channels, the stream's."""
        only = next(iter(self._channels)) if len(self._channels) == 1 else None
        for name in (x for x in data.channels if x not in self._channels and not only):
            raise ValueError(f"The channel {name!r} is not one of {list(self._channels)}.")
        return {name: only or name for name in data.channels or self._channels}

    def _known(self, data: Trajectories, values: Values) -> dict[Expr, Tensor]:
        """All that the channels read, at each time."""
        known = {leaf: x[..., None] for leaf, x in values.items()} | {TIME: data.times.double()}
        known |= {x: _item(data.varying, x).at(data.times).double() for x in self._varying}
        for index, name in enumerate(self._names(data).values()):
            measured = data.mask[..., index if data.channels else 0] | (data.values is None)
            known[_measured(name)] = measured.double()
        if self._compartments is not None:
            known |= self._compartments.solve(data, values, data.times)
            for leaf, (state, time) in self._earlier.items():
                times = time(known)[0].expand(data.mask.shape[:2]).maximum(data.start[..., None])
                times = with_start(times, start_of(data.times))  # type: ignore[arg-type]
                known[leaf] = self._compartments.solve(data, values, times)[state]
        return known

    def __repr__(self) -> str:
        return f"StreamModel({self._summary})"
