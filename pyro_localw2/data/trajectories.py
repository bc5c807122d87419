"""The subjects of a study: their designs and what was measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import validation
from .arrays import (
    ArrayLike,
    Index,
    Target,
    as_floats,
    as_rows,
    as_times,
    as_values,
    check_times,
    derived,
    move,
    move_times,
    unchecked,
)
from .doses import Doses
from .occasions import count_occasions
from .start import Start, settle_start, start_of, with_start
from .stated import Stated
from .stepwise import Stepwise


class _Named(dict[str, Any]):
    """Covariates, which a model looks up by name in whatever design it is given."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"These subjects have no covariate {name!r} of this kind, only {list(self)}. Name it "
            "in covariates= or varying= of read_table or Trajectories. A design needs all that the "
            "model reads, so start from the study, as in data.replace(times=..., values=None)."
        )


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Trajectories:
    """``N`` subjects, each observed at ``T`` times in ``D`` channels.

    Arguments may be tensors, NumPy arrays or lists, and become attributes of the same name.
    Floating-point arrays keep their precision; everything else takes torch's default dtype, or
    float64 where that would blur it.

    Args:
        times: ``(T,)``, or ``(N, T)`` padded by repeating a subject's last time. They never
            decrease; equal times are replicates.
        values: ``(N, T, D)``, NaN where nothing was measured. Leave it out for a design.
        initial: ``(N, S)`` known initial states.
        covariates: Names to ``(N,)``. Numbers are stored as floats, and text or a pandas
            categorical as int64 codes into ``levels[name]``.
        doses: A `Doses` schedule, shared or per subject.
        ids: ``(N,)`` labels that messages use, stored as a NumPy array. By default 0, 1, ...
        channels: ``D`` names, stored as a tuple. By default ``y``, or ``y0``, ``y1``, ...
        varying: Names to `Stepwise` covariates.
        levels: Names of categorical covariates to their labels, in the order of their codes.
        lower: Censoring limits that broadcast to ``(N, T, D)``, ``-inf`` where there is none.
            They are stored in that shape, and a value at or below its limit is stored at it.
        upper: The same from above, with ``+inf`` where there is none.
        subjects: ``N``, for a design in which nothing else gives it.
        start: When the initial state holds: one time, or ``(N,)``. By default each subject's first
            time. A solver that is given ``data.times`` starts there, or at an earlier dose.
        limit: The far end of interval censoring, which broadcasts to ``(N, T, D)``, NaN where there
            is none. A value stored at ``lower`` lies between ``limit`` and ``lower``, and one
            stored at ``upper`` between ``upper`` and ``limit``.
        occasion: The one of ``varying`` whose every change begins an occasion. By default each
            reset in ``doses`` does.

    >>> data = Trajectories([0, 1], [[[1.0], [2.0]], [[3.0], [float("nan")]]], ids=["a", "b"])
    >>> data
    Trajectories(2 subjects, 2 times, channels=('y',), 3 measurements)
    >>> data[1].mask.tolist(), data[1].ids.tolist()
    ([[[True], [False]]], ['b'])
    """

    times: Tensor
    values: Tensor | None
    initial: Tensor | None
    covariates: dict[str, Tensor]
    doses: Doses | None
    ids: np.ndarray
    channels: tuple[str, ...]
    varying: dict[str, Stepwise]
    levels: dict[str, tuple[Any, ...]]
    lower: Tensor | None
    upper: Tensor | None
    limit: Tensor | None
    occasion: str | None = None

    def __init__(
        self,
        times: ArrayLike,
        values: ArrayLike | None = None,
        *,
        initial: ArrayLike | None = None,
        covariates: Mapping[str, ArrayLike] | None = None,
        doses: Doses | None = None,
        ids: ArrayLike | None = None,
        channels: str | Sequence[str] | None = None,
        varying: Mapping[str, Stepwise] | None = None,
        levels: Mapping[str, Sequence[Any]] | None = None,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        subjects: int | None = None,
        start: ArrayLike | Start | None = None,
        limit: ArrayLike | None = None,
        occasion: str | None = None,
    ) -> None:
        self.__dict__.update(
            times=as_times(times, "times"),
            values=None if values is None else as_values(values, "values", 1),
            initial=None if initial is None else as_floats(initial, "initial"),
            doses=doses,
            varying=_Named(varying or {}),
            occasion=occasion,
            **_covariates_and_levels({} if covariates is None else covariates, levels or {}),
        )
        self._check_layout()
        labels = None if ids is None else validation.as_ids(ids)
        count = self._count_subjects(labels, subjects)
        self.__dict__.update(
            ids=np.arange(count) if labels is None else labels,
            channels=validation.as_channels(channels, self.values),
        )
        self._check_contents()
        like = torch.empty(0, device=self.times.device) if self.values is None else self.values
        floor = validation.as_limit(lower, "lower", self._shape, like)
        ceiling = validation.as_limit(upper, "upper", self._shape, like)
        censored = validation.censor(self.values, floor, ceiling, self.ids)
        far = validation.as_far_limit(limit, censored, floor, ceiling, self.ids)
        self.__dict__.update(values=censored, lower=floor, upper=ceiling, limit=far)
        begin = settle_start(start, self.times, self.values, self.ids)
        begin = begin._replace(assumed=begin.assumed and initial is None)
        self.__dict__.update(times=with_start(self.times, begin))

    @property
    def start(self) -> Tensor:
        """When the initial state holds: ``()`` or ``(N,)``, in float64. Copies keep it."""
        return self._start.times

    @property
    def _start(self) -> Start:
        return start_of(self.times) or settle_start(None, self.times, None, self.ids)

    @property
    def mask(self) -> Tensor:
        """``(N, T, D)`` booleans, true where a value was measured: nowhere, in a design."""
        if (values := self.values) is None:
            return self.times.new_zeros((), dtype=torch.bool).expand(self._shape)
        return derived(self, "mask", [values], lambda: ~values.isnan())

    @property
    def occasions(self) -> Stepwise | None:
        """Each subject's occasion, counted from 0. None if no subject has a second."""
        if "_occasions" in vars(self):
            return vars(self)["_occasions"]
        column, doses = None if self.occasion is None else self.varying[self.occasion], self.doses
        sources = [column.times, column.values] if column else []
        sources += [doses.times, doses.reset] if doses else []
        return derived(
            self, "occasions", sources, lambda: count_occasions(column, doses, self.start)
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Index) -> "Trajectories":
        """The given subjects, at a cost that grows with their number only. An int keeps one."""
        rows = as_rows(index)
        ids = self.ids[rows if isinstance(rows, slice) else rows.numpy()]
        times = self.times[rows] if self.times.dim() == 2 else self.times
        start = self.start[rows] if self.start.dim() else self.start
        part = self._map(lambda field: field[rows], times=times, start=start, ids=ids)
        stated = stated_of(self)
        return with_stated(part, stated and stated.of_subjects(lambda field: field[rows]))

    def to(self, target: Target) -> "Trajectories":
        """The data on another device or in another dtype. Times never lose their resolution."""
        return self._map(
            lambda field: move(field, target) if isinstance(field, Tensor) else field.to(target),
            times=move_times(self.times, target),
            start=self.start if isinstance(target, torch.dtype) else self.start.to(target),
            ids=self.ids,
        )

    def replace(self, **changes: Any) -> "Trajectories":
        """A validated copy with some arguments changed, such as ``replace(values=None)``."""
        kept = {field.name: getattr(self, field.name) for field in fields(self)}
        if "values" in changes and self.channels == validation.default_channels(len(self.channels)):
            kept["channels"] = self.channels if changes["values"] is None else None
        if "covariates" in changes:
            names = changes["covariates"] or {}
            kept["levels"] = {
                k: _widened(x, names[k]) for k, x in self.levels.items() if k in names
            }
        if "varying" in changes and self.occasion not in (changes["varying"] or {}):
            kept["occasion"] = None
        for name in ("lower", "upper"):
            kept[name] = _squeeze_constant_axes(kept[name])
        if changes.keys() & {"times", "values", "lower", "upper"}:
            kept["limit"] = None  # it describes the measurements that are being replaced
        kept["start"] = self._start
        copy = Trajectories(**(kept | changes))
        if not changes.keys() & {"times", "start", "initial"} and len(copy) == len(self):
            copy.__dict__.update(times=with_start(copy.times, self._start))
        stated = stated_of(self) if len(copy) == len(self) else None
        if stated and changes.keys() & {"times", "doses", "varying"}:
            laid_out = not stated.restarts or (copy.doses is not None and copy.doses.origin.any())
            stated = stated._replace(last=None) if laid_out else None
        return with_stated(copy, stated)

    def __repr__(self) -> str:
        parts = [f"{len(self)} subjects", f"{self.times.shape[-1]} times"]
        parts += [f"channels={self.channels}"] if self.channels else []
        parts += ["no values" if self.values is None else f"{int(self.mask.sum())} measurements"]
        for name in ("covariates", "varying"):
            parts += [f"{name}={tuple(getattr(self, name))}"] if getattr(self, name) else []
        optional = ("initial", "doses", "lower", "upper", "limit")
        parts += [name for name in optional if getattr(self, name) is not None]
        return f"Trajectories({', '.join(parts)})"

    @property
    def _shape(self) -> tuple[int, int, int]:
        return len(self), self.times.shape[-1], max(len(self.channels), 1)

    def _map(
        self, function: Any, *, times: Tensor, start: Tensor, ids: np.ndarray
    ) -> "Trajectories":
        optional = ("values", "initial", "doses", "lower", "upper", "limit")
        present = {name: getattr(self, name) for name in optional}
        # A part of a study keeps the study's number of occasions, and so the model's sites.
        present["_occasions"] = self.occasions
        return unchecked(
            Trajectories,
            times=with_start(times, self._start._replace(times=start)),
            ids=ids,
            channels=self.channels,
            levels=self.levels,
            occasion=self.occasion,
            _stated=stated_of(self),
            covariates=_Named({name: function(x) for name, x in self.covariates.items()}),
            varying=_Named({name: function(x) for name, x in self.varying.items()}),
            **{name: None if x is None else function(x) for name, x in present.items()},
        )

    def _check_layout(self) -> None:
        if self.times.dim() not in (1, 2) or self.times.shape[-1] == 0:
            raise ValueError(
                "times must have shape (times,) or (subjects, times), with at least one time, "
                f"but got {tuple(self.times.shape)}."
            )
        if self.values is not None:
            fix = "For a single channel, pass values[..., None]."
            validation.check_axes(self.values, "values", ("subjects", "times", "channels"), fix)
        if self.initial is not None:
            fix = "Pass initial[:, None] for a single state, or expand a shared one to all."
            validation.check_axes(self.initial, "initial", ("subjects", "states"), fix)
        if not isinstance(self.doses, Doses | None):
            raise TypeError(f"doses must be a Doses, but got {type(self.doses).__name__}.")
        for name, covariate in self.varying.items():
            if not isinstance(covariate, Stepwise):
                raise TypeError(f"varying[{name!r}] must be a Stepwise(times, values).")
        if self.occasion is not None and self.occasion not in self.varying:
            raise ValueError(f"occasion={self.occasion!r} must be among {list(self.varying)}.")

    def _count_subjects(self, ids: np.ndarray | None, subjects: int | None) -> int:
        arrays = {"values": self.values, "initial": self.initial, "ids": ids}
        arrays |= {f"covariates[{name!r}]": field for name, field in self.covariates.items()}
        return validation.count_subjects(
            {name: None if field is None else len(field) for name, field in arrays.items()}
            | {f"varying[{name!r}]": field.subjects for name, field in self.varying.items()}
            | {
                "times": len(self.times) if self.times.dim() == 2 else None,
                "doses": None if self.doses is None else self.doses.subjects,
                f"subjects={subjects}": subjects,
            }
        )

    def _check_contents(self) -> None:
        check_times(self.times, "times", self.ids)
        if self.values is not None:
            validation.check_values(self.values, self.times, self.ids, self.channels)
        if self.initial is not None:
            validation.check_finite(self.initial, "initial", self.ids)
        for name, covariate in self.covariates.items():
            validation.check_finite(covariate, f"covariates[{name!r}]", self.ids)


def stated_of(data: Trajectories) -> Stated | None:
    return vars(data).get("_stated")


def with_stated(data: Trajectories, stated: Stated | None) -> Trajectories:
    """Complete data that have just been made."""
    vars(data)["_stated"] = stated
    return data


def _covariates_and_levels(
    covariates: Mapping[str, ArrayLike], levels: Mapping[str, Sequence[Any]]
) -> dict[str, dict[str, Any]]:
    if not hasattr(covariates, "items"):
        raise TypeError(
            f"covariates must map names to one value per subject, as in {{'weight': ...}}, but got "
            f"{type(covariates).__name__}."
        )
    if unknown := [name for name in levels if name not in covariates]:
        raise ValueError(f"levels names {unknown}, but the covariates are {list(covariates)}.")
    pairs = {
        name: validation.as_covariate(name, x, levels.get(name)) for name, x in covariates.items()
    }
    return {
        "covariates": _Named({name: tensor for name, (tensor, _) in pairs.items()}),
        "levels": {name: labels for name, (_, labels) in pairs.items() if labels is not None},
    }


def _widened(levels: tuple[Any, ...], given: ArrayLike) -> tuple[Any, ...]:
    """With any new text after the labels that there are, so that those keep their codes."""
    labels = () if isinstance(given, Tensor) else np.ravel(np.asarray(given, dtype=object))
    return (*levels, *sorted({x for x in labels if isinstance(x, str)} - {*levels}))


def _squeeze_constant_axes(limit: Tensor | None) -> Tensor | None:
    """Shrink the axes along which a limit is constant, so that it also fits other times."""
    for axis in range(3):
        if limit is not None and (limit == limit.narrow(axis, 0, 1)).all():
            limit = limit.narrow(axis, 0, 1)
    return limit


def at_columns(data: Trajectories, column: int, count: int) -> Trajectories:
    """One of the times, with its values, as so many replicates. Nothing is copied."""
    times = data.times[..., column : column + 1].expand(*data.times.shape[:-1], count)
    changed: dict[str, Any] = {"times": times, "_derived": {}}
    for name in ("values", "lower", "upper", "limit"):
        field = getattr(data, name)
        changed[name] = field if field is None else field[:, column, None].expand(-1, count, -1)
    return unchecked(Trajectories, **vars(data) | changed)
