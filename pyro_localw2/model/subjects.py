"""A model's arguments, seen as subjects that can be selected, repeated and resampled."""

import hashlib
from dataclasses import dataclass, replace
from dataclasses import fields as fields_of
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Trajectories
from ..data.arrays import forget_derived

Data = Trajectories | Tensor | tuple[Any, ...]
"""The model's one argument, or a tuple of all its positional ones."""


@dataclass(frozen=True, eq=False)
class Subjects:
    args: tuple[Any, ...]
    count: int
    common: tuple[int, ...] = ()
    """The positions of arguments that only happen to be as long as the subjects are many."""

    @staticmethod
    def among(args: tuple[Any, ...]) -> "Subjects":
        """Those of the first `Trajectories`, else the rows of the tensor with most axes, if any."""
        tables = [x for x in args if isinstance(x, Trajectories)]
        tensors = [x for x in args if isinstance(x, Tensor) and x.dim()]
        largest = tables[0] if tables else max(tensors, key=Tensor.dim, default=())
        return Subjects(args, len(largest))

    @staticmethod
    def of(data: Data) -> "Subjects":
        """From the ``data`` argument of an analysis, which must hold some."""
        forget_derived()
        subjects = Subjects.among(data if isinstance(data, tuple) else (data,))
        if not subjects.rowwise:
            raise TypeError(
                f"data is a {type(data).__name__}, which holds no subjects. Pass Trajectories, as "
                "read_table gives, or a tuple of the model's arguments in which each tensor of "
                "the subjects has one row for each."
            )
        if not subjects.count:
            raise ValueError("data has no subjects. Pass at least one.")
        return subjects

    @property
    def table(self) -> Trajectories | None:
        return next((x for x in self.args if isinstance(x, Trajectories)), None)

    @property
    def ids(self) -> np.ndarray:
        return np.arange(self.count) if self.table is None else self.table.ids

    def take(self, rows: Tensor) -> tuple[Any, ...]:
        """The arguments for these subjects. One that has no row per subject stays as it is."""
        return tuple(
            x[rows.cpu()] if self._has_rows(x) and position not in self.common else x
            for position, x in enumerate(self.args)
        )

    def with_table(self, table: Trajectories) -> "Subjects":
        return replace(self, args=tuple(table if x is self.table else x for x in self.args))

    def digest(self) -> str:
        """A checksum of the subjects' measurements and designs."""
        digest = hashlib.sha256()
        for arg in self.args:
            fields = [arg]
            if isinstance(arg, Trajectories):
                fields = [arg.times, arg.values, arg.initial, arg.lower, arg.upper, arg.limit]
                fields += [arg.start, *arg.covariates.values()]
                if arg.doses:
                    fields += [getattr(arg.doses, x.name) for x in fields_of(arg.doses)]
                fields += [y for x in arg.varying.values() for y in (x.times, x.values)]
            for tensor in (x for x in fields if isinstance(x, Tensor)):
                digest.update(tensor.detach().to("cpu", torch.float64).numpy().tobytes())
        return digest.hexdigest()

    @property
    def doubtful(self) -> list[int]:
        """The tensors whose first axis might be times or channels, since these are as many."""
        shapes = [
            x.mask.shape if isinstance(x, Trajectories) else np.shape(x) for x in self.rowwise
        ]
        if not any(self.count in shape[1:] for shape in shapes):
            return []
        return [i for i, x in enumerate(self.args) if isinstance(x, Tensor) and self._has_rows(x)]

    @property
    def rowwise(self) -> list[Any]:
        return [x for x in self.args if self._has_rows(x)]

    def _has_rows(self, arg: Any) -> bool:
        indexed = isinstance(arg, Trajectories) or (isinstance(arg, Tensor) and arg.dim() > 0)
        return indexed and len(arg) == self.count


def matching_rows(given: np.ndarray, wanted: np.ndarray) -> Tensor:
    """A design's row for each subject: by id if it names the very same ones, else in turn."""
    places = {label: row for row, label in enumerate(given.tolist())}
    named = list(places) != list(range(len(given))) and len(places) == len(given)
    if named and places.keys() == set(wanted.tolist()):
        return torch.tensor([places[label] for label in wanted.tolist()])
    if named and len(given) > 1:
        known = [(row, x) for row, x in enumerate(wanted.tolist()) if x in places]
        if moved := [x for row, x in known if places[x] != row]:
            raise ValueError(
                f"Subject {moved[0]} has another row in the design than in the data, and the two "
                "do not hold the same ids. Give the design these very subjects."
            )
    return torch.arange(len(wanted)) % len(given)
