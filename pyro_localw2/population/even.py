"""Standard Normal draws that are spread evenly, so that summaries have next to no random error."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(eq=False)
class Even:
    """Hands out the columns of ``count`` Sobol points. Means, medians and covariances are exact."""

    count: int
    used: int = 0

    def normal(self, width: int, like: Tensor) -> Tensor:
        self.used += width
        columns = _points(self.count, 8 * (self.used // 8 + 1))[:, self.used - width : self.used]
        return columns.to(like, copy=True)

    def uniform(self, like: Tensor) -> Tensor:
        return torch.special.ndtr(self.normal(1, like))


@lru_cache(maxsize=8)
def _points(count: int, width: int) -> Tensor:
    """In opposite pairs, and whitened if there are enough for that."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=0)
        half = torch.special.ndtri(engine.draw(-(-count // 2), dtype=torch.float64).clamp(1e-9))
        if len(half) > 4 * width:
            root = torch.linalg.cholesky(half.T @ half / len(half))
            half = torch.linalg.solve_triangular(root, half.T, upper=False).T
        return torch.cat([half, -half])[:count]
