"""Which subjects a rank holds, and which it sees in a step."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..transport.blocks import nearest_blocks
from .design import design_of, standardised
from .process import seeded
from .subjects import Subjects

_BATCH_FROM, _BATCH = 10_000, 2048
_LOCAL_FROM = 16
"""In a study of fewer minibatches than this, a random one has neighbours almost as close."""


class Batches:
    """Deals the subjects in a model's arguments out to ranks, and into minibatches."""

    def __init__(self, args: tuple[Any, ...], batch_size: int | None, ranks: int) -> None:
        self.everyone = self.own = Subjects.among(args)
        self.ranks, count = ranks, self.everyone.count
        if batch_size is None and count > _BATCH_FROM and self.everyone.table is not None:
            batch_size = _BATCH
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
        rows = torch.arange(rank, self.everyone.count, self.ranks)
        self.own = Subjects(self.everyone.take(rows), len(rows))

    def draw(self) -> tuple[Any, ...]:
        if self.size is None:
            return self.own.args
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        rows = generator.choice(self.own.count, self.size, replace=False)
        return self.own.take(torch.from_numpy(rows))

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
        if design is None or self.size is None or count < _LOCAL_FROM * self.size:
            return None
        with seeded(0):
            order = nearest_blocks(design.double().numpy(), count, self.size // 2 + 1).ravel()
        return torch.from_numpy(np.append(order, np.setdiff1d(np.arange(count), order)))
