"""Which subjects a rank holds, and which it sees in a step."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._process import seeded
from ..model.study import design_of, standardised
from ..model.subjects import Subjects
from ..settings import SETTINGS
from ..transport.blocks import nearest_blocks


class Batches:
    """Deals the subjects in a model's arguments out to ranks, and into minibatches."""

    def __init__(self, args: tuple[Any, ...], batch_size: int | None, ranks: int) -> None:
        self.everyone = self.own = Subjects.among(args)
        self.ranks, count = ranks, self.everyone.count
        if batch_size is None and count > SETTINGS.batch_from and self.everyone.table is not None:
            batch_size = max(SETTINGS.batch, ranks * SETTINGS.pooled_from)
        if (batch_size is not None or ranks > 1) and not count:
            raise ValueError(
                "batch_size and distributed need the subjects among the model's positional "
                "arguments, as Trajectories or as tensors with one row for each subject."
            )
        if batch_size is not None and batch_size < 2 * ranks:
            raise ValueError(f"batch_size={batch_size} cannot show a spread. Use 32 or more.")
        self.size = None if batch_size is None or batch_size >= count else batch_size // ranks

    @property
    def per_pass(self) -> int:
        """How many steps see as many subjects as there are."""
        return 1 if self.size is None else self.everyone.count // (self.size * self.ranks)

    def shard(self, rank: int) -> None:
        """Shuffled first: a file may alternate its groups, and no rank should see only one."""
        with seeded(0):
            rows = torch.randperm(self.everyone.count)[rank :: self.ranks]
        self.own = Subjects(self.everyone.take(rows), len(rows))

    def draw(self) -> tuple[Any, ...]:
        return _some(self.own, self.size)

    def draw_from_all(self) -> tuple[Any, ...]:
        """The same on every rank that has the same seed."""
        return _some(self.everyone, self.size)

    def draw_nearby(self) -> tuple[Any, ...]:
        """A minibatch of subjects with like designs, in which each subject is as likely as any.

        A large study has far closer neighbours than a random minibatch of it does, and closer
        neighbours give a sharper gradient.
        """
        if self.size is None or self._tour is None:
            return self.draw()
        window = torch.randint(self.own.count, ()) + torch.arange(self.size)
        return self.own.take(self._tour[window % self.own.count])

    @cached_property
    def _tour(self) -> Tensor | None:
        """All subjects, in an order that keeps like designs together."""
        table, count = self.own.table, self.own.count
        design = None if table is None else standardised(design_of(table))
        if design is None or self.size is None or count < SETTINGS.nearby_from * self.size:
            return None
        with seeded(0):
            order = nearest_blocks(design.double().numpy(), count, self.size // 2 + 1).ravel()
        return torch.from_numpy(np.append(order, np.setdiff1d(np.arange(count), order)))


def _some(subjects: Subjects, size: int | None) -> tuple[Any, ...]:
    if size is None:
        return subjects.args
    generator = np.random.default_rng(int(torch.randint(2**62, ())))
    return subjects.take(torch.from_numpy(generator.choice(subjects.count, size, replace=False)))
