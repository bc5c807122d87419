"""The default `Network` and its gradient as two kernels, in place of 120 calls to torch.

Arrays have one column for each draw. ``w`` holds the packed weights, and ``at`` where each of
`PARTS` starts.
"""

import math

import numpy as np

from .._kernels import kernel

PARTS = (
    *("shift", "stretch", "direct", "bias", "mix", "slope", "fan"),
    *("mean0", "sd0", "bias0", "gain0", "left", "right", "mean", "sd"),
)
_SHIFT, _STRETCH, _DIRECT, _BIAS, _MIX, _SLOPE, _FAN = range(7)
_MEAN0, _SD0, _BIAS0, _GAIN0, _LEFT, _RIGHT, _MEAN, _SD = range(7, 15)
_vectorised = kernel(fastmath={"reassoc", "contract"})


@_vectorised
def _layer(
    x: np.ndarray, mean: np.ndarray, sd: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`uncertain_linear` without a bias, and its noise over its spread."""
    outputs, spread = np.zeros(noise.shape), np.full(noise.shape, 1e-20)
    for j in range(len(noise)):
        for i in range(len(x)):
            centre, variance = mean[i * len(noise) + j], sd[i * len(noise) + j] ** 2
            for n in range(x.shape[1]):
                outputs[j, n] += centre * x[i, n]
                spread[j, n] += variance * x[i, n] * x[i, n]
        for n in range(x.shape[1]):
            root = math.sqrt(spread[j, n])
            outputs[j, n], spread[j, n] = outputs[j, n] + root * noise[j, n], noise[j, n] / root
    return outputs, spread


@_vectorised
def _layer_back(
    x: np.ndarray,
    w: np.ndarray,
    mean: int,
    sd: int,
    ratio: np.ndarray,
    grad: np.ndarray,
    total: np.ndarray,
) -> np.ndarray:
    """Add the gradients of the weights from ``mean`` and ``sd`` on, and return that of ``x``."""
    back = np.zeros(x.shape)
    for i in range(len(x)):
        for j in range(len(grad)):
            k, first, second = i * len(grad) + j, 0.0, 0.0
            centre, spread = w[mean + k], w[sd + k]
            for n in range(x.shape[1]):
                pull = grad[j, n] * ratio[j, n] * x[i, n] * spread
                first, second = first + grad[j, n] * x[i, n], second + pull * x[i, n]
                back[i, n] += grad[j, n] * centre + pull * spread
            total[mean + k], total[sd + k] = first, second
    return back


@_vectorised
def _tanh(x: float) -> float:
    """By one ``exp``. Its error is absolute, which is all that the network needs."""
    return 1 - 2 / (1 + math.exp(2 * x))


@_vectorised
def _brakes(w: np.ndarray, at: np.ndarray, p: int) -> tuple[float, float]:
    left, right = w[at[_LEFT] + p], w[at[_RIGHT] + p]
    return 1 / (1 + math.exp(3 - 4 * left)), 1 / (1 + math.exp(3 - 4 * right))


@_vectorised
def forward(
    w: np.ndarray, at: np.ndarray, x: np.ndarray, noise: np.ndarray, width: int, knee: float
) -> tuple:
    """``x`` is ``z`` and then the inputs; ``noise`` is for the units and then for the outputs."""
    size, count = len(noise) - width, x.shape[1]
    sharp, ratio0 = _layer(x, w[at[_MEAN0] :], w[at[_SD0] :], noise[:size])
    units = np.empty(sharp.shape)
    for h in range(size):
        bias, sharpness = w[at[_BIAS0] + h], 3 * math.exp(2 * w[at[_GAIN0] + h])
        for n in range(count):
            sharp[h, n] = (sharp[h, n] + bias) * sharpness
            units[h, n] = _tanh(sharp[h, n])
    core, ratio = _layer(units, w[at[_MEAN] :], w[at[_SD] :], noise[size:])
    fan, mixed, output = np.ones(core.shape), np.zeros(core.shape), np.empty(core.shape)
    tails = np.empty(core.shape)
    for p in range(width):
        (left, right), direct = _brakes(w, at, p), math.exp(w[at[_DIRECT] + p])
        for n in range(count):
            tails[p, n] = x[p, n] - knee * _tanh(x[p, n] / knee)
            z = x[p, n] - (left if x[p, n] < 0 else right) * tails[p, n]
            core[p, n] = core[p, n] / math.sqrt(size) + w[at[_BIAS] + p] + direct * z
            output[p, n] = w[at[_SHIFT] + p]
            for q in range(len(x) - width):
                fan[p, n] *= math.exp(0.5 * x[width + q, n] * w[at[_FAN] + q * width + p])
                output[p, n] += x[width + q, n] * w[at[_SLOPE] + q * width + p]
            core[p, n] *= fan[p, n]
        for other in range(p + 1):
            share = 1.0 if other == p else w[at[_MIX] + other * width + p]
            share *= math.exp(w[at[_STRETCH] + p])
            for n in range(count):
                mixed[p, n] += share * core[other, n]
                output[p, n] += share * core[other, n]
    return output, (x, tails, sharp, ratio0, units, ratio, fan, core, mixed)


@_vectorised
def backward(w: np.ndarray, at: np.ndarray, kept: tuple, grad: np.ndarray) -> np.ndarray:
    """The gradient of ``w``, from that of the output and what `forward` kept."""
    x, tails, sharp, ratio0, units, ratio, fan, core, mixed = kept
    (width, count), total, back = grad.shape, np.zeros(len(w)), np.zeros(grad.shape)
    for p in range(width):
        stretch = math.exp(w[at[_STRETCH] + p])
        for other in range(p + 1):
            share, pull = 1.0 if other == p else w[at[_MIX] + other * width + p], 0.0
            for n in range(count):
                back[other, n] += share * stretch * grad[p, n]
                pull += stretch * grad[p, n] * core[other, n]
            total[at[_MIX] + other * width + p] = 0.0 if other == p else pull
    for p in range(width):
        (left, right), direct = _brakes(w, at, p), math.exp(w[at[_DIRECT] + p])
        for n in range(count):
            total[at[_SHIFT] + p] += grad[p, n]
            total[at[_STRETCH] + p] += grad[p, n] * mixed[p, n]
            for q in range(len(x) - width):
                total[at[_SLOPE] + q * width + p] += grad[p, n] * x[width + q, n]
                total[at[_FAN] + q * width + p] += 0.5 * back[p, n] * core[p, n] * x[width + q, n]
            pull = back[p, n] * fan[p, n]
            below, above = left * min(tails[p, n], 0.0), right * max(tails[p, n], 0.0)
            total[at[_BIAS] + p] += pull
            total[at[_DIRECT] + p] += pull * direct * (x[p, n] - below - above)
            total[at[_LEFT] + p] -= pull * direct * below * 4 * (1 - left)
            total[at[_RIGHT] + p] -= pull * direct * above * 4 * (1 - right)
            back[p, n] = pull / math.sqrt(len(units))
    back = _layer_back(units, w, at[_MEAN], at[_SD], ratio, back, total)
    for h in range(len(units)):
        sharpness, gain, bias = 3 * math.exp(2 * w[at[_GAIN0] + h]), 0.0, 0.0
        for n in range(count):
            pull = back[h, n] * (1 - units[h, n] * units[h, n])
            gain, bias, back[h, n] = gain + pull * sharp[h, n], bias + pull, pull * sharpness
        total[at[_GAIN0] + h], total[at[_BIAS0] + h] = 2 * gain, bias * sharpness
    _layer_back(x, w, at[_MEAN0], at[_SD0], ratio0, back, total)
    return total
