"""The local, time-decoupled squared Wasserstein loss.

The method is that of Xia et al., Neural Networks 193 (2026) 107893.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._devices import common_device
from .._kernels import as_array
from . import cuda, sinkhorn
from .neighbourhoods import Neighbourhoods, find_neighbourhoods
from .sinkhorn import Sinkhorn
from .slices import measurement_patterns

Transport = Literal["exact", "sinkhorn"] | Sinkhorn


def local_w2(
    observed: Tensor,
    simulated: Tensor,
    context: Tensor | None,
    radius: float,
    *,
    times: Tensor | None = None,
    mask: Tensor | None = None,
    transport: Transport = "exact",
) -> Tensor:
    """The loss of Xia et al., Neural Networks 193 (2026) 107893, exact and differentiable.

    ``loss = Σ_t weight(t) · mean over j of W2²(observed[B(j), t], simulated[B(j), t])``, where
    ``B(j)`` is every subject whose context lies within ``radius`` of subject ``j``'s. W2² has
    uniform weights and squared Euclidean cost, summed over channels.

    Args:
        observed, simulated: ``(..., N, T, D)``. Only the batch dimensions broadcast.
        context: ``(N, S)`` or ``(N,)``, usually the initial states. ``None`` makes all subjects
            neighbours.
        radius: from 0 to ``math.inf``.
        times: ``(T,)``, in order. Each time weighs as the share of the span that ends at it, so the
            initial time weighs nothing, and replicates split their time's weight. Without
            ``times``, or with no span, all slices weigh the same: leave the initial one out.
        mask: ``(N, T)`` or ``(N, T, D)``, true where measured; other values are never read. At each
            time a subject is compared with those neighbours that have the same channels measured,
            and the mean is over the subjects measured. Empty times give their weight to the rest.
        transport: ``"exact"``, or the debiased Sinkhorn divergence as ``"sinkhorn"`` or
            ``Sinkhorn(epsilon)``.

    Returns:
        A tensor of the batch shape, with first derivatives for ``observed`` and ``simulated``.

    >>> observed = torch.tensor([0.0, 1.0, 10.0, 11.0]).reshape(4, 1, 1)
    >>> simulated = torch.tensor([11.0, 10.0, 1.0, 0.0]).reshape(4, 1, 1)
    >>> local_w2(observed, simulated, None, float("inf"))
    tensor(0.)
    >>> local_w2(observed, simulated, torch.tensor([0.0, 0.0, 1.0, 1.0]), 0.5)
    tensor(100.)
    """
    device = common_device(observed=observed, simulated=simulated)
    batch = _batch_shape(observed, simulated)
    subjects, count, channels = observed.shape[-3:]
    measured = _checked_mask(mask, (subjects, count, channels))
    weights = _subject_weights(_time_weights(times, count), measured)
    neighbourhoods = find_neighbourhoods(context, radius, subjects)
    used = np.flatnonzero(weights)
    x = _slices("observed", observed, batch, measured, used)
    y = _slices("simulated", simulated, batch, measured, used)
    patterns = np.tile(measurement_patterns(measured.swapaxes(0, 1)[used]), (batch.numel(), 1))
    exact_on_gpu = transport == "exact" and device.type == "cuda"
    on_device = exact_on_gpu and cuda.covers(neighbourhoods.sizes.max(), channels)
    solve = cuda.solve_slices_on_device if on_device else _on_the_cpu(transport)
    sums = _SliceSums.apply(x, y, neighbourhoods, patterns, solve)
    weighted = sums.reshape(*batch, len(used)) * torch.from_numpy(weights[used]).to(sums)
    return weighted.sum(-1).to(torch.promote_types(observed.dtype, simulated.dtype))


class _SliceSums(torch.autograd.Function):
    """Each slice's sum over centres. At the optimum the plans count as constants."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor,
        neighbourhoods: Neighbourhoods,
        patterns: np.ndarray,
        solve: Callable[..., Any],
    ) -> Tensor:
        total, *gradients = solve(x, y, neighbourhoods, patterns)
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        dx, dy = (upstream[:, None, None] * gradient for gradient in ctx.saved_tensors)
        return dx, dy, None, None, None


def _on_the_cpu(transport: str | Sinkhorn) -> Callable[..., Any]:
    solve: Callable[..., Any]
    if transport == "exact":
        from .kernels.warm import solve_slices as solve
    elif transport == "sinkhorn":
        solve = partial(sinkhorn.solve_slices, Sinkhorn())
    elif isinstance(transport, Sinkhorn):
        solve = partial(sinkhorn.solve_slices, transport)
    else:
        raise ValueError(
            f'transport={transport!r} is unknown. Use "exact", "sinkhorn" or Sinkhorn(epsilon).'
        )

    def through_arrays(x: Tensor, y: Tensor, *layout: Any) -> list[Tensor]:
        return [torch.from_numpy(a).to(x) for a in solve(as_array(x), as_array(y), *layout)]

    return through_arrays


def _batch_shape(observed: Tensor, simulated: Tensor) -> torch.Size:
    shapes = f"observed has shape {tuple(observed.shape)} and simulated {tuple(simulated.shape)}"
    if observed.ndim < 3 or observed.shape[-3:] != simulated.shape[-3:]:
        raise ValueError(
            f"{shapes}. Both must end in the same (subjects, times, channels); "
            "add a single channel with [..., None]."
        )
    if 0 in observed.shape[-3:]:
        raise ValueError(f"{shapes}. Give at least one subject, time and channel.")
    if not (observed.is_floating_point() or simulated.is_floating_point()):
        raise TypeError(f"simulated is {simulated.dtype}. Convert it with .float().")
    try:
        return torch.Size(np.broadcast_shapes(observed.shape[:-3], simulated.shape[:-3]))
    except ValueError:
        raise ValueError(f"{shapes}. Make their batch dimensions equal, or of size 1.") from None


def _checked_mask(mask: Tensor | None, shape: tuple[int, int, int]) -> np.ndarray:
    if mask is None:
        return np.ones(shape, bool)
    mask = torch.as_tensor(mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask is {mask.dtype}. Pass a boolean mask, true where measured.")
    if mask.shape not in (shape[:2], (*shape[:2], 1), shape):
        raise ValueError(f"mask has shape {tuple(mask.shape)}. Use {shape[:2]} or {shape}.")
    return np.broadcast_to(mask.cpu().numpy().reshape(*shape[:2], -1), shape).copy()


def _checked_times(times: Tensor, count: int) -> np.ndarray:
    grid = as_array(times) if torch.is_tensor(times) else np.array(times, np.float64, ndmin=1)
    if grid.ndim > 2 or grid.shape[-1] != count or grid.size == 0:
        raise ValueError(f"times has shape {grid.shape}. Give one time for each slice: ({count},).")
    if not np.isfinite(grid).all():
        raise ValueError("times has a value that is not finite. Give every slice its time.")
    first = grid.reshape(-1, count)[0]
    if (differs := (grid.reshape(-1, count) != first).any(1)).any():
        raise ValueError(
            f"Subjects 0 and {differs.argmax()} have different times, but the published loss "
            "compares subjects at the same time. Put them on one grid and pass mask=, or use "
            "LocalW2Loss(), which handles unequal designs."
        )
    if (back := np.diff(first) < 0).any():
        k = back.argmax()
        raise ValueError(
            f"times is out of order: times[{k}] = {first[k]:g} is followed by {first[k + 1]:g}. "
            "Sort the times, and the trajectories with them."
        )
    return first


def _time_weights(times: Tensor | None, count: int) -> np.ndarray:
    if times is None:
        return np.ones(count)
    grid = _checked_times(times, count)
    distinct, index, replicates = np.unique(grid, return_inverse=True, return_counts=True)
    if len(distinct) == 1:
        return np.ones(count)
    return (np.diff(distinct, prepend=distinct[0]) / replicates)[index]


def _subject_weights(time_weights: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """``(T,)``, the weight of one measured subject at each time."""
    counts = measured.any(2).sum(0)
    weights = time_weights * (counts > 0)
    if not weights.any():
        raise ValueError(
            "mask leaves nothing to compare (with times=, the initial time weighs nothing). "
            "Make it true where a value was measured."
        )
    return weights / weights.sum() / np.maximum(counts, 1)


def _slices(
    name: str, values: Tensor, batch: torch.Size, measured: np.ndarray, used: np.ndarray
) -> Tensor:
    """The slices at the used times as ``(batch * times, N, D)``, with zeros under the mask."""
    if not measured.all():
        values = torch.where(torch.from_numpy(measured).to(values.device), values, 0)
    if not (finite := values.isfinite()).all():
        *_, subject, time, channel = where = (~finite).nonzero()[0].tolist()
        raise ValueError(
            f"{name} is {values[tuple(where)].item()} for subject {subject} at time index {time}, "
            f"channel {channel}. Replace that value, or leave it out with mask=."
        )
    values = values.transpose(-3, -2).index_select(-3, torch.from_numpy(used).to(values.device))
    # Sums over many subjects need float64, which Apple's GPUs lack.
    values = values.float() if values.is_mps else values.double()
    return values.expand(*batch, -1, -1, -1).reshape(-1, *values.shape[-2:])
