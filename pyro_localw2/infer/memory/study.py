"""The codes, ranges and statistics of a study. Ranges are rounded outwards, to hide their ends."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data import Doses, Stepwise, Trajectories
from ...model.run import Model
from ...model.subjects import Subjects
from ...population.covariates import measured_subjects, plain_label
from ...population.population import Population
from .statistics import Statistics, habits_of

ENTANGLED = (
    "A subject's predictions depend on which other subjects the model is given, so neither the fit "
    "nor any analysis of it can be trusted. Torch's own mean, median, std, quantile, min and max "
    "keep the study's values. Compute anything else once, outside the model, as in "
    "centre = float(np.median(weights)), or give it to the data as a covariate."
)
_BEYOND = 0.25
"""How far past its range, as a share of that, a covariate is no longer near the study's."""


@dataclass(frozen=True)
class Memory:
    """All but the ``weights`` is plain data, and is saved with the fit."""

    covariates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each has a ``range``; or ``labels`` in the order of their codes, and those ``measured``."""
    read: list[str] = field(default_factory=list)
    """The covariates that the model itself reads."""
    statistics: Statistics = field(default_factory=dict)
    channels: list[str] = field(default_factory=list)
    layout: dict[str, Any] = field(default_factory=dict)
    """Enough to make up subjects that the model can run: see `example`."""
    keywords: list[str] = field(default_factory=list)
    """The names of the model's keyword arguments."""
    measurements: str = ""
    """`Study.digest`, if it is known."""
    entangled: bool = False
    """Whether the model ties subjects together in a way that ``statistics`` cannot undo."""
    kept: bool = True
    """False for a fit that was saved without a memory."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """Of the model's modules before the fit. They are not saved."""

    @staticmethod
    def of(
        model: Model, everyone: Subjects, some: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "Memory":
        statistics, read, weights = habits_of(model, everyone, some, kwargs)
        if (data := everyone.table) is None:
            return Memory(statistics=statistics, keywords=[*kwargs], weights=weights)
        rows, covariates = measured_subjects(data), dict[str, dict[str, Any]]()
        for name, values in data.covariates.items():
            if name in data.levels:
                labels = [plain_label(x) for x in data.levels[name]]
                covariates[name] = {"labels": labels, "measured": values[rows].unique().tolist()}
            else:
                covariates[name] = {"range": _range(values[rows])}
        for name, x in data.varying.items():
            covariates.setdefault(name, {"range": _range(x.values)})["varying"] = True
        read = list(covariates) if read is None else read
        return Memory(
            covariates,
            read,
            statistics,
            [*data.channels],
            _layout(data),
            [*kwargs],
            weights=weights,
        )

    def to_save(self, populations: Sequence[Population], subjects: int) -> "Memory":
        """Only the covariates in use, and no labels that are one to a subject, as ids are."""
        used = {*self.read, *(name for x in populations for name in x.encoding.columns)}
        kept = {
            name: x | {"labels": [], "measured": []}
            if len(x.get("measured", ())) >= subjects
            else x
            for name, x in self.covariates.items()
            if name in used
        }
        return replace(self, covariates=kept, weights={})

    def conformed(
        self, data: Trajectories, populations: Sequence[Population], *, simulated: bool
    ) -> Trajectories:
        """The data with the study's codes and order of channels, or why they cannot have them."""
        linked = {k: x for each in populations for k, x in each.encoding.columns.items()}
        given: dict[str, Any] = {k: x.values for k, x in data.varying.items()} | data.covariates
        rows = slice(None) if simulated else measured_subjects(data)
        for name, labels in data.levels.items():
            given[name] = [labels[i] for i in data.covariates[name][rows].unique().tolist()]
        given.pop(data.occasion or "", None)
        self.check(given, linked, strict=simulated)
        recoded = {
            name: self.codes(name, data.covariates[name], data.levels[name])
            for name in data.levels
            if name in self.read
            and self._labels(name) not in (None, [*map(plain_label, data.levels[name])])
        }
        if recoded:
            levels = data.levels | {name: self._labels(name) for name in recoded}
            data = data.replace(covariates=data.covariates | recoded, levels=levels)
        return _with_channels(data, self.channels)

    def codes(self, name: str, own: Tensor, levels: Sequence[Any]) -> Tensor:
        known, labels = self._labels(name) or [], [plain_label(x) for x in levels]
        codes = torch.tensor([known.index(x) if x in known else -1 for x in labels]).to(own)[own]
        if (codes < 0).any():
            raise ValueError(
                f"Covariate {name!r} is {labels[int(own[codes < 0][0])]!r}, but the study has only "
                f"{known}, so the model has no code for it. Spell it as the study does."
            )
        return codes

    def check(self, given: Mapping[str, Any], linked: Mapping[str, Any], *, strict: bool) -> None:
        """Name the values, or lists of labels, of which the study can say nothing."""
        for name in (x for x in given if x in self.read or x in linked):
            known, x = self.covariates.get(name) or _of_encoding(linked.get(name, {})), given[name]
            if "range" in known and not known.get("open"):
                _check_range(
                    name, np.ravel(x.detach().cpu() if isinstance(x, Tensor) else x), known
                )
            elif "labels" in known and not isinstance(x, Tensor):
                _check_labels(name, x, known, strict and name in linked)

    def example(self, count: int, given: Mapping[str, Any] | None = None) -> Trajectories | None:
        """Made-up subjects, who take the ends and the middle of each range unless it is given."""
        if not self.layout:
            return None
        first, last = self.layout["times"]
        covariates, levels, varying = {}, {}, {}
        for turn, name in enumerate(self.covariates, 1):
            known, rows = self.covariates[name], torch.arange(count)
            if "labels" in known:
                levels[name], choices = known["labels"], torch.tensor(known["measured"])
            else:
                low, high = known["range"]
                choices = torch.tensor([low, high, (low + high) // 2 if high - low >= 2 else low])
            values = choices[(rows + turn * (rows // len(choices))) % len(choices)]
            if given is not None and name in given:
                values = _tiled(given[name], known.get("labels"), count)
            if known.get("varying"):
                varying[name] = Stepwise([first], values[:, None])
            covariates[name] = values
        doses, initial = np.array(self.layout["doses"]).T, self.layout["initial"]
        return Trajectories(
            [first + (last - first) * share for share in (0.03, 0.1, 0.3, 0.6, 1.0)],
            torch.ones(count, 5, len(self.channels)) if self.channels else None,
            initial=initial and torch.tensor(initial).expand(count, -1),
            covariates=covariates,
            levels=levels,
            varying=varying,
            doses=Doses(first, doses[0], compartment=doses[1], rate=doses[2])
            if doses.size
            else None,
            channels=self.channels or None,
            subjects=count,
            start=first,
        ).to(getattr(torch, self.layout["dtype"]))

    def _labels(self, name: str) -> list[Any] | None:
        return self.covariates.get(name, {}).get("labels")


def _check_labels(name: str, given: Any, known: dict[str, Any], strict: bool) -> None:
    seen, labels = [known["labels"][i] for i in known["measured"]], map(plain_label, given)
    if unseen := [x for x in labels if x in known["labels"] and x not in seen]:
        message = f"No fitted subject has {name}={unseen[0]!r}, so its effect was not learned."
        if strict:
            raise ValueError(f"{message} Use one of {seen}, or fit subjects who have it.")
        warnings.warn(message, stacklevel=2)


def _check_range(name: str, values: np.ndarray, known: dict[str, Any]) -> None:
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"Covariate {name!r} must be finite numbers, as in the study, but is text."
        )
    low, high = known["range"]
    room = _BEYOND * (high - low) + 1e-6 * abs(high)
    far = (values < max(low - room, low / 2 if low > 0 else -np.inf)) | (values > high + room)
    if (far & np.isfinite(values)).any():
        warnings.warn(
            f"{name}={values[far][0]:g} is far outside the study, in which it is between {low:g} "
            f"and {high:g}. The answer is extrapolation.",
            stacklevel=2,
        )


def _tiled(given: Any, labels: list[Any] | None, count: int) -> Tensor:
    values = [plain_label(x) for x in given]
    if labels is not None and (unknown := [x for x in values if x not in labels]):
        raise ValueError(f"A covariate is {unknown[0]!r}, but the study has only {labels}.")
    codes = torch.tensor([float(x) if labels is None else labels.index(x) for x in values])
    return codes[torch.arange(count) % len(codes)]


def _range(values: Tensor) -> list[float]:
    """Widened to a tenth of its own length, or so, but never past 0."""
    low, high = float(values.detach().min()), float(values.detach().max())
    digits = 1 - math.floor(math.log10((high - low) or abs(high) or 1))
    ends = []
    for x, outward in ((low, math.floor), (high, math.ceil)):
        own = max(digits, -math.floor(math.log10(abs(x) or 1)))
        ends.append(outward(x * 10.0**own) / 10.0**own)
    return [float(f"{x:.12g}") for x in ends]


def _of_encoding(column: Mapping[str, Any]) -> dict[str, Any]:
    if "labels" in column:
        return {"labels": column["labels"], "measured": np.flatnonzero(column["shares"]).tolist()}
    if not column:
        return {}
    ends = column["mean"] + column["sd"] * np.array([-2.5, 2.5])
    return {"range": _range(torch.tensor(np.exp(ends) if column.get("log") else ends))}


def _layout(data: Trajectories) -> dict[str, Any]:
    def rough(values: Tensor) -> float:
        return float(f"{float(values.detach().double().mean()):.1g}")

    doses = []
    if (given := data.doses) is not None:
        routes = torch.stack(
            [given.compartment, given.rate.sign().where(given.rate >= 0, given.rate)], -1
        )
        for route in routes[given.amounts > 0].unique(dim=0):
            own = (routes == route).all(-1) & (given.amounts > 0)
            doses.append([rough(given.amounts[own]), int(route[0]), rough(given.rate[own])])
    like = data.times if data.values is None else data.values
    return {
        "times": _range(torch.stack([data.start.min(), data.times.detach().max().to(data.start)])),
        "doses": doses,
        "initial": None if data.initial is None else [rough(x) for x in data.initial.T],
        "dtype": str(like.dtype).removeprefix("torch."),
    }


def _with_channels(data: Trajectories, channels: list[str]) -> Trajectories:
    """A new table may have the study's channels in another order, or only some of them."""
    if not data.channels or [*data.channels] == channels or not {*data.channels} <= {*channels}:
        return data
    if data.values is None and len(data.channels) < len(channels):  # it asks for only those
        return data
    own = [data.channels.index(x) if x in data.channels else -1 for x in channels]
    blanks = {"values": torch.nan, "lower": -torch.inf, "upper": torch.inf, "limit": torch.nan}
    fields = {
        name: torch.nn.functional.pad(x, (0, 1), value=blank)[..., own]
        for name, blank in blanks.items()
        if (x := getattr(data, name)) is not None
    }
    return data.replace(channels=channels, **fields)
