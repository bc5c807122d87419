"""Covariates as a network's input: numbers are standardised, categories are one-hot."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Trajectories


def covariates_of(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]
) -> Trajectories | None:
    """The first of a model's arguments that has all the named covariates."""
    if not names:
        return None
    tables = [x for x in (*args, *kwargs.values()) if isinstance(x, Trajectories)]
    for data in tables:
        if set(names) <= set(data.covariates):
            return data
    raise ValueError(
        f"The guide needs the covariates {names}, but the model's arguments have "
        f"{[name for data in tables for name in data.covariates]}. Pass Trajectories that has "
        "them, as read_table(..., covariates=[...]) gives."
    )


def measured_subjects(data: Trajectories) -> Tensor | slice:
    """Those from whom anything is learned; in a design, all."""
    seen = data.mask.flatten(1).any(1)
    return seen if seen.any() else slice(None)


def plain_label(label: Any) -> Any:
    """A label that JSON can hold: anything but a number or text, such as an interval, as text."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float) else str(label)


def _on_scale(name: str, values: Tensor, column: Mapping[str, Any]) -> Tensor:
    if column.get("log") and values.min() <= 0:
        raise ValueError(
            f"Covariate {name!r} acts by its logarithm, so it must be positive, but it is "
            f"{float(values.min()):g} for some subject."
        )
    return values.double().log() if column.get("log") else values.double()


def _round_middle(values: Tensor) -> float:
    """The median to the first digit of the SD, as 70 kg is; of a flag, its lower value."""
    if len(distinct := values.unique()) <= 2:
        return float(distinct[0])
    median, sd = float(values.quantile(0.5)), float(values.std())
    size = min(sd, median) if distinct[0] > 0 else sd
    return round(median, -math.floor(math.log10(size)))


def effect_of(covariate: str, category: Any) -> str:
    return f"effect of {covariate}" + ("" if category is None else f"={category}")


@dataclass(frozen=True)
class Encoding:
    """A covariate's ``mean``, ``sd`` and ``reference``, or ``labels`` and ``shares``.

    The first two are of the logarithm if it has ``log``. With ``sites``, it acts on these alone.
    """

    columns: dict[str, dict[str, Any]]

    @staticmethod
    def of(
        data: Trajectories | None, names: list[str], roles: Mapping[str, dict[str, Any]]
    ) -> "Encoding":
        """``roles`` gives some covariates their ``log`` and ``sites``."""
        columns: dict[str, dict[str, Any]] = {}
        for name in names:
            assert data is not None
            values = data.covariates[name][measured_subjects(data)]
            if name in data.levels:
                labels = [plain_label(label) for label in data.levels[name]]
                counts = values.bincount(minlength=len(labels))
                columns[name] = {"labels": labels, "shares": (counts / len(values)).tolist()}
            else:
                reference = _round_middle(values.double())
                values = _on_scale(name, values, roles.get(name, {}))
                mean, sd = values.mean().item(), values.std(correction=0).item()
                columns[name] = {"mean": mean, "sd": sd or 1.0, "reference": reference}
        return Encoding({name: x | roles.get(name, {}) for name, x in columns.items()})

    @property
    def linked(self) -> bool:
        """Whether the covariates act only on the sites that were chosen for them."""
        return any("sites" in column for column in self.columns.values())

    @property
    def reference(self) -> dict[str, Any]:
        """The covariates of the typical subject: the first category, or a round middle value."""
        typical = {}
        for name, x in self.columns.items():
            if "labels" in x:
                typical[name] = x["labels"][np.flatnonzero(x["shares"])[0]]
            else:
                typical[name] = x.get(
                    "reference", math.exp(x["mean"]) if x.get("log") else x["mean"]
                )
        return typical

    @property
    def terms(self) -> list[tuple[str, Any, float]]:
        """Each input's covariate and category, and how far it moves for one unit of that."""
        return [
            (name, label, 2.0 if "labels" in column else 1 / column["sd"])
            for name, column in self.columns.items()
            for label in column.get("labels", [None])
        ]

    def reaches(self, labels: list[str]) -> Tensor:
        """``(width, sites)``: whether an input may act on each of these."""
        rows = [[x in self.columns[k].get("sites", labels) for x in labels] for k, *_ in self.terms]
        return torch.tensor(rows, dtype=torch.bool).view(self.width, len(labels))

    @property
    def width(self) -> int:
        return sum(len(column.get("labels", [0])) for column in self.columns.values())

    @property
    def informative(self) -> list[bool]:
        """Which inputs a linear model can use: all but a first and any absent category."""
        flags: list[bool] = []
        for column in self.columns.values():
            present = [share > 0 for share in column.get("shares", [1, 1])]
            present[present.index(True)] = False
            flags += present if "labels" in column else [True]
        return flags

    def of_data(self, data: Trajectories) -> Tensor:
        parts = []
        for name, column in self.columns.items():
            values = data.covariates[name]
            if "labels" in column:
                present, values = values.unique(return_inverse=True)
                levels = data.levels.get(name)
                labels = [i if levels is None else levels[i] for i in present.tolist()]
                values = self._codes(name, labels).to(values.device)[values]
            parts.append(self._encode(name, values))
        return torch.cat(parts, 1)

    def of_values(
        self, given: Mapping[str, Any] | Trajectories | None, count: int
    ) -> Tensor | None:
        """``(count, width)`` from one value for each covariate, or from ``count`` of them."""
        named = given.covariates if isinstance(given, Trajectories) else given
        if not self.columns:
            return None
        if missing := [name for name in self.columns if named is None or name not in named]:
            raise ValueError(
                f"This population is conditional on {list(self.columns)}, and got no value for "
                f"{missing}. Pass covariates={{{missing[0]!r}: ...}}."
            )
        assert given is not None
        if isinstance(given, Trajectories):
            return self.of_data(given)[torch.arange(count) % len(given)]
        return torch.cat([self._column(name, given[name], count) for name in self.columns], 1)

    def typical(self, count: int) -> Tensor | None:
        """Independent stand-ins for the study's covariates, whose own values are not kept."""
        parts = [
            self._encode(name, torch.tensor(column["shares"]).multinomial(count, replacement=True))
            if "labels" in column
            else torch.randn(count, 1)
            for name, column in self.columns.items()
        ]
        return torch.cat(parts, 1) if parts else None

    def _column(self, name: str, given: Any, count: int) -> Tensor:
        values = np.ravel(given.cpu() if isinstance(given, Tensor) else given)
        if len(values) not in (1, count):
            raise ValueError(
                f"Covariate {name!r} has {len(values)} values. Give one, or one for each of the "
                f"{count} draws."
            )
        if "labels" in self.columns[name]:
            return self._encode(name, self._codes(name, values.tolist())).expand(count, -1)
        if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise ValueError(f"Covariate {name!r} must be finite numbers, but got {given!r}.")
        return self._encode(name, torch.tensor(values.astype(float))).expand(count, -1)

    def _codes(self, name: str, labels: list[Any]) -> Tensor:
        known, labels = self.columns[name]["labels"], [plain_label(label) for label in labels]
        if unseen := [label for label in labels if label not in known]:
            raise ValueError(
                f"Covariate {name!r} is {unseen[0]!r}, but the study has only {known}."
            )
        return torch.tensor([known.index(label) for label in labels])

    def _encode(self, name: str, values: Tensor) -> Tensor:
        column = self.columns[name]
        if "labels" not in column:
            return ((_on_scale(name, values, column) - column["mean"]) / column["sd"])[:, None]
        shares = torch.tensor(column["shares"], dtype=torch.float64, device=values.device)
        return 2 * (torch.nn.functional.one_hot(values, len(shares)) - shares)
