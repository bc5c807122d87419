"""Which subjects a rank holds, and which it sees in a step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Trajectories

_BATCH_FROM, _BATCH = 10_000, 4096


class Subjects:
    """Deals the subjects in a model's arguments out to ranks, and into minibatches."""

    def __init__(self, args: tuple[Any, ...], batch_size: int | None, ranks: int) -> None:
        tables: list[Any] = [x for x in args if isinstance(x, Trajectories)]
        tables = tables or [x for x in args if isinstance(x, Tensor) and x.dim()]
        self.args, self.ranks = args, ranks
        self.count = len(max(tables, key=lambda x: getattr(x, "ndim", 0))) if tables else 0
        self.plain = not any(isinstance(x, Trajectories) for x in args)
        if batch_size is None and self.count > _BATCH_FROM and not self.plain:
            batch_size = _BATCH
        if (batch_size is not None or ranks > 1) and not tables:
            raise ValueError(
                "batch_size and distributed need the subjects among the model's positional "
                "arguments, as Trajectories or as tensors with one row for each subject."
            )
        if batch_size is not None and batch_size < 2 * ranks:
            raise ValueError(f"batch_size={batch_size} cannot show a spread. Use 32 or more.")
        self.batch = None if batch_size is None or batch_size >= self.count else batch_size // ranks
        self.own = args

    def shard(self, rank: int) -> None:
        if self.ranks > 1:
            rows = torch.arange(rank, self.count, self.ranks)
            self.own, self.count = self._select(self.args, self.count, rows), len(rows)

    def draw(self) -> tuple[Any, ...]:
        if self.batch is None:
            return self.own
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        rows = torch.from_numpy(generator.choice(self.count, self.batch, replace=False))
        return self._select(self.own, self.count, rows)

    def first(self, count: int) -> tuple[Any, ...]:
        """At most so many subjects, where the model is known to take any number."""
        if (self.plain or self.count <= _BATCH_FROM) and self.batch is None:
            return self.own
        return self._select(self.own, self.count, torch.arange(min(count, self.count)))

    def _select(self, args: tuple[Any, ...], count: int, rows: Tensor) -> tuple[Any, ...]:
        def by_subject(x: Any) -> bool:
            has_rows = isinstance(x, Trajectories) or (isinstance(x, Tensor) and x.dim() > 0)
            return has_rows and len(x) == count

        return tuple(x[rows] if by_subject(x) else x for x in args)
