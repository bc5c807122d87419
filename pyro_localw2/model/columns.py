"""Sites as labelled scalar columns."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

_LARGEST_SHOWN = 64


def labels(name: str, shape: Sequence[int]) -> list[str]:
    return [f"{name}[{','.join(map(str, i))}]" if i else name for i in np.ndindex(tuple(shape))]


def columns(
    values: Mapping[str, Tensor], lead: int = 1, most: int | None = _LARGEST_SHOWN
) -> dict[str, np.ndarray]:
    """The first ``most`` components of each site, keeping the first ``lead`` axes."""
    by_label: dict[str, np.ndarray] = {}
    for name, value in values.items():
        flat = value.detach().reshape(*value.shape[:lead], -1).movedim(-1, 0).cpu().double()
        by_label |= zip(labels(name, value.shape[lead:])[:most], flat.numpy(), strict=False)
    return by_label
