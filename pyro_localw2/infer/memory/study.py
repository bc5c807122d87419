"""The codes, ranges and statistics of a study. Ranges are rounded outwards, to hide their ends."""

import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data import Doses, Stepwise, Trajectories
from ...data.trajectories import stated_of, with_stated
from ...model.run import Model
from ...model.subjects import Subjects
from ...population.covariates import measured_subjects, plain_label
from ...population.population import Population, covariate_columns
from .statistics import Statistics, habits_of

ENTANGLED = (
    "A subject's predictions depend on which other subjects the model is given, so neither the fit "
    "nor any analysis of it can be trusted. Torch's own mean, median, std, quantile, min and max "
    "keep the study's values. Compute anything else once, outside the model, as in "
    "centre = float(np.median(weights)), or give it to the data as a covariate."
)
_STEPS, _SHARES = 24, (0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0)
"""The values of a made-up covariate, and the made-up times, as shares of the study's."""
_BEYOND = 0.25
"""How far past its range, as a share of that, a covariate is no longer near the study's."""


@dataclass(frozen=True)
class Memory:
    """All but the ``weights`` is plain data, and is saved with the fit."""

    covariates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each has a ``range``; or ``labels`` in the order of their codes, and those ``measured``.

    The column of occasions has the labels of its codes as ``occasions``.
    """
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
    design: str = ""
    """`design_of` the study."""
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
                measured = values[rows].unique().tolist()
                private = len(measured) == len(values[rows]) > 1
                covariates[name] = {"labels": labels, "measured": measured, "private": private}
            else:
                covariates[name] = _numeric(values[rows])
        for name, x in data.varying.items():
            covariates.setdefault(name, _numeric(x.values))["varying"] = True
        # Labels that differ between subjects, as dates do, mean nothing to a model.
        occasions = _occasions(data)
        if data.occasion and 0 < len(occasions) <= data.varying[data.occasion].values.shape[-1]:
            covariates[data.occasion]["occasions"] = occasions
        read = list(covariates) if read is None else read
        parts = covariates, read, statistics, [*data.channels], _layout(data), [*kwargs]
        memory = Memory(*parts, weights=weights)
        return replace(memory, design=memory.design_of(data))

    def design_of(self, data: Trajectories | None) -> str:
        """A checksum of the times, doses and covariates that the model reads, in any order."""
        if data is None:
            return ""
        columns = [torch.atleast_2d(data.times), data.initial]
        columns += [data.covariates[x][:, None] for x in self.read if x in data.covariates]
        columns += [data.varying[x].values for x in self.read if x in data.varying]
        if (doses := data.doses) is not None:
            columns += [doses.times, doses.amounts, doses.compartment, doses.rate, doses.additional]
        present = (x.detach().cpu().float() for x in columns if x is not None)
        rows = torch.cat([x.expand(len(data), -1) for x in present], 1).numpy()
        return f"{zlib.crc32(b''.join(sorted(x.tobytes() for x in rows))):08x}"

    def to_save(self, populations: Sequence[Population]) -> "Memory":
        """Only the covariates in use, and no labels that are one to a subject, as ids are."""
        used = {*self.read, *covariate_columns(populations)}
        kept = {
            name: x | {"labels": [], "measured": []} if x.get("private") else x
            for name, x in self.covariates.items()
            if name in used
        }
        return replace(self, covariates=kept, weights={})

    def conformed(
        self, data: Trajectories, populations: Sequence[Population], *, simulated: bool
    ) -> Trajectories:
        """The data with the study's codes and order of channels, or why they cannot have them."""
        linked = covariate_columns(populations)
        data = self._with_occasions(self._with_labels(data))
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

    def codes(self, name: str, given: Tensor, levels: Sequence[Any]) -> Tensor:
        known, labels = self._labels(name) or [], [plain_label(x) for x in levels]
        by_level = torch.tensor([known.index(x) if x in known else -1 for x in labels])
        codes = by_level.to(given)[given]
        if not known:
            raise ValueError(
                f"Covariate {name!r} has a label for each subject, which a saved fit does not "
                "hold. Fit the model again, or give the data numbers in its place."
            )
        if (codes < 0).any():
            raise ValueError(
                f"Covariate {name!r} is {labels[int(given[codes < 0][0])]!r}, but the study has "
                f"only {known}, so the model has no code for it. Spell it as the study does."
            )
        return codes

    def check(self, given: Mapping[str, Any], linked: Mapping[str, Any], *, strict: bool) -> None:
        """Name the values, or lists of labels, of which the study can say nothing."""
        for name in (x for x in given if x in self.read or x in linked):
            known, x = self.covariates.get(name) or _of_encoding(linked.get(name, {})), given[name]
            if "range" in known and not known.get("open"):
                values = x.detach().cpu() if isinstance(x, Tensor) else x
                _check_range(name, np.ravel(values), known)
            elif "labels" in known and not isinstance(x, Tensor):
                _check_labels(name, x, known, strict and name in linked)

    def example(self, count: int, given: Mapping[str, Any] | None = None) -> Trajectories | None:
        """Made-up subjects, whose covariates spread over each range unless they are given."""
        if not self.layout:
            return None
        first, last = self.layout["times"]
        covariates, levels, varying = {}, {}, {}
        for turn, name in enumerate(self.covariates, 1):
            known = self.covariates[name]
            if "labels" in known:
                levels[name], choices = known["labels"], torch.tensor(known["measured"])
            else:
                low, high = known["range"]
                steps = min(_STEPS, int(high - low) + 1) if known["whole"] else _STEPS
                choices = torch.linspace(low, high, steps)
                choices = choices.round() if known["whole"] else choices
            # NumPy promises that this generator stays as it is, as a saved fingerprint needs.
            order = np.random.RandomState(turn).permutation(count) / max(count - 1, 1)
            values = choices[(order * (len(choices) - 1)).round().astype(int)]
            if given is not None and name in given:
                values = _tiled(given[name], known.get("labels"), count)
            if known.get("varying"):
                varying[name] = Stepwise([first], values[:, None])
            covariates[name] = values
        table, initial = np.array(self.layout["doses"]).T, self.layout["initial"]
        doses = Doses(first, table[0], compartment=table[1], rate=table[2]) if table.size else None
        return Trajectories(
            [first + (last - first) * share for share in _SHARES],
            torch.ones(count, len(_SHARES), len(self.channels)) if self.channels else None,
            initial=initial and torch.tensor(initial).expand(count, -1),
            covariates=covariates,
            levels=levels,
            varying=varying,
            doses=doses,
            channels=self.channels or None,
            subjects=count,
            start=first,
        ).to(getattr(torch, self.layout["dtype"]))

    def _with_labels(self, data: Trajectories) -> Trajectories:
        """A table in which a category's labels all look like numbers has read them as numbers."""
        for name in (x for x in self.read if x in data.covariates and x not in data.levels):
            if not (labels := self._labels(name)):
                continue
            by_text = {f"{x:g}" if isinstance(x, float) else str(x): x for x in labels}
            texts = [f"{x:.7g}" for x in data.covariates[name].tolist()]
            if unknown := [x for x in texts if x not in by_text]:
                raise ValueError(
                    f"Covariate {name!r} is the number {unknown[0]}, but the study has the "
                    f"categories {labels}. Give one of those."
                )
            covariates = data.covariates | {name: [by_text[x] for x in texts]}
            data = data.replace(covariates=covariates, levels=data.levels | {name: labels})
        return data

    def _with_occasions(self, data: Trajectories) -> Trajectories:
        """A table that lacks the study's first occasions counts from another."""
        name, present = data.occasion or "", _occasions(data)
        known = self.covariates.get(name, {}).get("occasions", [])
        if not known or present == known[: len(present)] or (stated := stated_of(data)) is None:
            return data
        labels, column = [*dict.fromkeys(known + present)], data.varying[name]
        codes = column.values.new_tensor([labels.index(x) for x in present])[column.values.long()]
        varying = data.varying | {name: Stepwise(column.times, codes, hold=column.hold)}
        return with_stated(data.replace(varying=varying), stated._replace(occasions=tuple(labels)))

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


def _occasions(data: Trajectories) -> list[Any]:
    return [*map(plain_label, stated.occasions)] if (stated := stated_of(data)) else []


def _numeric(values: Tensor) -> dict[str, Any]:
    low, high = _range(values)
    whole = not (values % 1).any()
    ends = [float(math.ceil(low)), float(math.floor(high))] if whole else [low, high]
    # An end that several subjects share, as the last of some codes, is nobody's own.
    for side, x in enumerate((values.min(), values.max())):
        ends[side] = float(x) if whole and (values == x).sum() > 2 else ends[side]
    return {"range": ends, "whole": whole}


def _range(values: Tensor) -> list[float]:
    """Widened to round numbers, by up to half of its length, but never past 0."""
    low, high = float(values.detach().min()), float(values.detach().max())
    coarse, ends = 10.0 ** math.floor(math.log10((high - low) or abs(high) / 10 or 1)) / 2, []
    for x, outward in ((low, math.floor), (high, math.ceil)):
        unit = min(coarse, 10.0 ** math.floor(math.log10(abs(x) or 1)))
        ends.append(float(f"{outward(round(x / unit, 5)) * unit:.12g}"))
    return ends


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
        kinds = given.rate.sign().where(given.rate >= 0, given.rate)
        routes = torch.stack([given.compartment, kinds], -1)
        for route in routes[given.amounts > 0].unique(dim=0):
            taken = (routes == route).all(-1) & (given.amounts > 0)
            doses.append([rough(given.amounts[taken]), int(route[0]), rough(given.rate[taken])])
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
    columns = [data.channels.index(x) if x in data.channels else -1 for x in channels]
    blanks = {"values": torch.nan, "lower": -torch.inf, "upper": torch.inf, "limit": torch.nan}
    fields = {
        name: torch.nn.functional.pad(x, (0, 1), value=blank)[..., columns]
        for name, blank in blanks.items()
        if (x := getattr(data, name)) is not None
    }
    return data.replace(channels=channels, **fields)
