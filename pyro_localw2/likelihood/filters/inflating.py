"""An ensemble transform Kalman filter with fewer members than states, and so with inflation.

A small ensemble understates its own error, and in chaotic dynamics then loses the subject.
Multiplying its anomalies keeps the error bounded, in proportion to the noise (Takeda and Sakajo,
SIAM/ASA J. Uncertain. Quantif. 12 (2024)).
"""

import torch
from torch import Tensor

_INFLATIONS = torch.linspace(0, 1.2, 100, dtype=torch.float64).square().exp()
"""Those that are tried: from 1 to 4, and closest together near 1."""


def analysis(members: Tensor, gaps: Tensor, inflation: float | None) -> Tensor:
    """The ``(M, B, S)`` members, once one time's values are taken in.

    Args:
        gaps: ``(M, B, D)``: their forecasts less the values, in SDs of the noise; 0 if unmeasured.
        inflation: Of the anomalies. None takes the most probable one, as the finite-size filter
            does (Bocquet, Nonlin. Processes Geophys. 18 (2011) 735).
    """
    count, mean, miss = len(members), members.mean(0), gaps.mean(0)
    spread = (gaps - miss).transpose(0, 1)
    signal, axes = torch.linalg.eigh(spread @ spread.mT)
    signal, pull = signal.relu()[..., None], -axes.mT @ spread @ miss[..., None]
    # The prior precision of each member's weight, for each inflation.
    precision = (count - 1) / (_INFLATIONS if inflation is None else torch.tensor([inflation])) ** 2
    precision = precision.to(members)
    cost = (1 + 1 / count) * precision - (count + 1) * precision.log()
    cost = cost - (pull.square() / (signal + precision)).sum(1)
    precision = precision[cost.argmin(1)].where(gaps.any(0).any(1), count - 1)[:, None, None]
    shrink = ((count - 1) / (signal + precision)).sqrt()
    weights = (axes @ (pull / (signal + precision))).mT + axes @ (shrink * axes.mT)
    return mean + (weights @ (members - mean).transpose(0, 1)).transpose(0, 1)
