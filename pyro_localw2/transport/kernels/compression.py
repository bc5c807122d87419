"""The map from values to residuals in one pass, where torch would make eight."""

import math

import numpy as np

from ..._kernels import kernel


@kernel()
def compress(
    values: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    linear: float,
    residual: np.ndarray,
    slope: np.ndarray,
) -> None:
    """For ``(K, M)`` values and their ``(M,)`` centres and scales."""
    for k in range(len(values)):
        for i in range(len(centre)):
            residual[k, i], slope[k, i] = (values[k, i] - centre[i]) / scale[i], 1 / scale[i]
        for i in range(len(centre)):
            if abs(residual[k, i]) > linear:
                growth = min(abs(residual[k, i]) - linear + 1, 1e30)
                residual[k, i] = math.copysign(linear + math.log(growth), residual[k, i])
                slope[k, i] /= growth
