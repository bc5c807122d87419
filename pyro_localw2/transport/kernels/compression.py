"""The map from values to residuals in one pass, where torch would make eight."""

import math

from ..._kernels import Float1, Float2, kernel


@kernel()
def compress(
    values: Float2,
    centre: Float1,
    scale: Float1,
    linear: float,
    residual: Float2,
    slope: Float2,
) -> None:
    """For ``(K, M)`` values and their ``(M,)`` centres and scales."""
    for k in range(len(values)):
        for i in range(len(centre)):
            residual[k, i], slope[k, i] = (values[k, i] - centre[i]) / scale[i], 1 / scale[i]
        i = 0
        while i < len(centre):
            # A plain loop would be vectorised, and would then take the logarithm of every value.
            while i < len(centre) and not abs(residual[k, i]) > linear:
                i += 1
            if i < len(centre):
                growth = min(abs(residual[k, i]) - linear + 1, 1e30)
                residual[k, i] = math.copysign(linear + math.log(growth), residual[k, i])
                slope[k, i] /= growth
            i += 1
