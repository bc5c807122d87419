"""How far a fitted population is from the true one."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from .._kernels import as_array
from .assignment import assign

Draws = torch.Tensor | ArrayLike

_MOST_DRAWS = 2000


def scaled_error(truth: Draws, fitted: Draws) -> float:
    """W2² for each parameter, in units of the true SDs. A point mass at the true mean scores 1.

    ``truth`` and ``fitted`` are draws, ``(n,)`` or ``(n, P)``, and their counts may differ. One
    parameter uses all draws; several use a fixed random choice of at most 2,000 a side.

    >>> scaled_error([1.0, 5.0], [3.0])
    1.0
    """
    a, b = _comparable(truth, fitted)
    if (constant := np.ptp(a, axis=0) == 0).any():
        raise ValueError(
            f"Parameter {constant.argmax()} of truth does not vary, so it has no SD to scale by. "
            "Leave it out, or use published_error."
        )
    centre, scale = a.mean(0), a.std(0)
    return _squared_w2((a - centre) / scale, (b - centre) / scale) / a.shape[1]


def published_error(truth: Draws, fitted: Draws) -> float:
    """``W2² / E‖truth‖²``, after Xia et al., Neural Networks 193 (2026) 107893.

    The expectation is our reading. The largest parameter dominates this error and even a point mass
    scores well, so report the point mass's value beside it. Draws are as for `scaled_error`.

    >>> published_error([1.0, 3.0], [2.0])
    0.2
    """
    a, b = _comparable(truth, fitted)
    norm = float(np.sqrt(np.square(a).sum(1).mean()))
    if norm == 0:
        raise ValueError("truth is zero everywhere, so no error is relative to it. Shift both.")
    return _squared_w2(a / norm, b / norm)


def count_modes(draws: Draws) -> int:
    """The peaks of a kernel density (bandwidth 0.2 SD) with a prominence of 5% of the highest.

    >>> count_modes([-1.1, -1.0, -0.9, 0.9, 1.0, 1.1])
    2
    """
    from scipy.ndimage import gaussian_filter1d
    from scipy.signal import find_peaks

    values = _as_draws("draws", draws)
    if values.shape[1] != 1:
        raise ValueError(f"draws has {values.shape[1]} parameters. Pass one, as draws[:, k].")
    if np.ptp(values) == 0:
        return 1
    bins_per_bandwidth, margin = 50, 300
    bins = (values[:, 0] - values.min()) / (0.2 * values.std()) * bins_per_bandwidth
    counts = np.pad(np.bincount(np.rint(bins).astype(np.int64)), margin).astype(float)
    density = gaussian_filter1d(counts, bins_per_bandwidth, mode="constant")
    return len(find_peaks(density, prominence=0.05 * density.max())[0])


def _as_draws(name: str, draws: Draws) -> np.ndarray:
    values = as_array(draws) if isinstance(draws, torch.Tensor) else np.asarray(draws, np.float64)
    if values.ndim not in (1, 2) or values.size == 0:
        raise ValueError(f"{name} has shape {values.shape}. Use (draws,) or (draws, parameters).")
    values = values.reshape(len(values), -1)
    if (bad := ~np.isfinite(values).all(1)).any():
        raise ValueError(f"Draw {bad.argmax()} of {name} is not finite. Leave such draws out.")
    return values


def _comparable(truth: Draws, fitted: Draws) -> tuple[np.ndarray, np.ndarray]:
    a, b = _as_draws("truth", truth), _as_draws("fitted", fitted)
    if a.shape[1] != b.shape[1]:
        raise ValueError(
            f"truth has {a.shape[1]} parameters and fitted has {b.shape[1]}. "
            "Give both the same columns, in the same order."
        )
    return a, b


def _squared_w2(a: np.ndarray, b: np.ndarray) -> float:
    if a.shape[1] == 1:
        return _between_quantiles(np.sort(a[:, 0]), np.sort(b[:, 0]))
    a, b = _thinned(a), _thinned(b)
    if len(a) != len(b):
        return _between_unequal_clouds(a, b)
    partner = assign(torch.from_numpy(a)[None], torch.from_numpy(b)[None])[0][0].numpy()
    return float(np.square(a - b[partner]).sum(1).mean())


def _between_quantiles(a: np.ndarray, b: np.ndarray) -> float:
    """Integrate the squared gap of two step quantile functions, on a grid of 1 / (n m)."""
    n, m = len(a), len(b)
    steps = np.union1d(np.arange(n) * m, np.arange(m) * n)
    return float(np.diff(steps, append=n * m) @ np.square(a[steps // m] - b[steps // n]) / (n * m))


def _thinned(draws: np.ndarray) -> np.ndarray:
    """Chosen at random, since draws may come sorted or interleaved."""
    if len(draws) <= _MOST_DRAWS:
        return draws.copy()
    return draws[np.random.default_rng(0).choice(len(draws), _MOST_DRAWS, replace=False)]


def _between_unequal_clouds(a: np.ndarray, b: np.ndarray) -> float:
    import ot
    from scipy.spatial.distance import cdist

    # POT is silently wrong for costs far from 1, and only warns when it stops early.
    cost = cdist(a, b, "sqeuclidean")
    reduced = cost - cost.min(1, keepdims=True)
    reduced -= reduced.min(0)
    plan, log = ot.emd([], [], reduced / (reduced.max() or 1.0), numItermax=10**8, log=True)
    if log["warning"]:
        raise RuntimeError(f"POT failed ({log['warning']}). Pass equally many draws a side.")
    return float((plan * cost).sum())
