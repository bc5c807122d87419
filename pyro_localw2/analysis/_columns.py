"""Sites as labelled scalar columns, on the scale in which they are compared."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

_LARGEST_SHOWN = 64


def labels(name: str, shape: Sequence[int]) -> list[str]:
    return [f"{name}[{','.join(map(str, i))}]" if i else name for i in np.ndindex(tuple(shape))]


def columns(values: Mapping[str, Tensor], lead: int = 1) -> dict[str, np.ndarray]:
    """Each component of each site, as in `Fit.summary`, keeping the first ``lead`` axes."""
    found: dict[str, np.ndarray] = {}
    for name, value in values.items():
        flat = value.detach().reshape(*value.shape[:lead], -1).movedim(-1, 0).cpu().double()
        found |= zip(labels(name, value.shape[lead:])[:_LARGEST_SHOWN], flat.numpy(), strict=False)
    return found
