"""Which subjects a rank holds, and which it sees in a step."""

from typing import Any

import numpy as np
import torch

from .subjects import Subjects

_BATCH_FROM, _BATCH = 10_000, 4096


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

    def shard(self, rank: int) -> None:
        rows = torch.arange(rank, self.everyone.count, self.ranks)
        self.own = Subjects(self.everyone.take(rows), len(rows))

    def draw(self) -> tuple[Any, ...]:
        if self.size is None:
            return self.own.args
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        rows = generator.choice(self.own.count, self.size, replace=False)
        return self.own.take(torch.from_numpy(rows))

    def first(self, count: int) -> tuple[Any, ...]:
        """At most so many subjects, where the model is known to take any number."""
        if self.size is None and (self.own.table is None or self.own.count <= _BATCH_FROM):
            return self.own.args
        return self.own.take(torch.arange(min(count, self.own.count)))
