"""The usual `Network` in NumPy, with its gradient by hand: torch's cost per call would dominate."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..settings import SETTINGS

Arrays = dict[str, np.ndarray]


def _parts(flat: np.ndarray, places: dict[str, tuple[slice, tuple[int, ...]]]) -> Arrays:
    return {name: flat[part].reshape(shape) for name, (part, shape) in places.items()}


def _normal(like: Tensor, *shape: int) -> np.ndarray:
    return torch.randn(shape, dtype=like.dtype, device="cpu").numpy()


class Drawn(torch.autograd.Function):
    """`Network.in_torch` with at most one layer, of tanh units, and the same random numbers."""

    @staticmethod
    @np.errstate(all="ignore")
    def forward(ctx: Any, weights: Tensor, inputs: Tensor, network: Any) -> Tensor:
        w, x = _parts(weights.numpy(force=True).copy(), network.places), inputs.numpy()
        kept: Arrays = {"x": x}
        direct = z = _normal(weights, len(x), network.width)
        if network.depth:
            brakes = 1 / (1 + np.exp(3 - 4 * np.stack([w["left"], w["right"]])))
            kept["excess"] = excess = z - SETTINGS.knee * np.tanh(z / SETTINGS.knee)
            kept["brakes"], direct = brakes, z - np.where(z < 0, *brakes) * excess
        kept["direct"] = direct * np.exp(w["direct"])
        core = kept["direct"] + w["bias"]
        if network.depth:
            kept["units"] = units = np.hstack([z, x]) if x.shape[1] else z
            kept["sharpness"] = SETTINGS.sharpness * np.exp(2 * w["gain0"])
            kept["sums"] = sums = _uncertain(units, w["mean0"], w["sd0"], weights, kept, "0")
            sums += w["bias0"]
            sums *= kept["sharpness"]
            kept["hidden"] = hidden = np.tanh(sums)
            bend = _uncertain(hidden, w["mean"], w["sd"], weights, kept, "")
            core += bend / math.sqrt(len(w["sd"]))
        shift = w["shift"]
        if x.shape[1]:
            kept["fan"] = np.exp(0.5 * x @ w["fan"])
            core, shift = core * kept["fan"], shift + x @ w["slope"]
        kept["core"] = core
        if network.correlated and network.width > 1:
            kept["upper"] = upper = np.arange(network.width) > np.arange(network.width)[:, None]
            core = core + core @ (w["mix"] * upper)
        kept["stretched"] = core * np.exp(w["stretch"])
        ctx.kept, ctx.w, ctx.places, ctx.size = kept, w, network.places, len(weights)
        return torch.from_numpy(kept["stretched"] + shift)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @np.errstate(all="ignore")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        kept, w, pull = ctx.kept, ctx.w, grad.numpy()
        flat, ones, x = np.zeros(ctx.size, pull.dtype), np.ones(len(pull), pull.dtype), kept["x"]
        g = _parts(flat, ctx.places)
        g["shift"][:], g["stretch"][:] = ones @ pull, ones @ (pull * kept["stretched"])
        if x.shape[1]:
            g["slope"][:] = x.T @ pull
        pull = pull * np.exp(w["stretch"])
        if "upper" in kept:
            g["mix"][:] = kept["core"].T @ pull * kept["upper"]
            pull = pull + pull @ (w["mix"] * kept["upper"]).T
        if x.shape[1]:
            g["fan"][:], pull = 0.5 * x.T @ (pull * kept["core"]), pull * kept["fan"]
        g["bias"][:], g["direct"][:] = ones @ pull, ones @ (pull * kept["direct"])
        if "hidden" not in kept:
            return torch.from_numpy(flat), None, None
        slopes = -4 * np.exp(w["direct"]) * kept["brakes"] * (1 - kept["brakes"])
        g["left"][:] = slopes[0] * (ones @ (pull * np.minimum(kept["excess"], 0)))
        g["right"][:] = slopes[1] * (ones @ (pull * np.maximum(kept["excess"], 0)))
        pull, hidden = pull / math.sqrt(len(w["sd"])), kept["hidden"]
        spread = pull * kept["ratio"]
        g["mean"][:], g["sd"][:] = hidden.T @ pull, w["sd"] * (kept["squares"].T @ spread)
        pull = np.dot(pull, w["mean"].T) + hidden * np.dot(spread, np.square(w["sd"]).T)
        pull *= 1 - kept["squares"]
        g["gain0"][:] = 2 * ones @ (pull * kept["sums"])
        g["bias0"][:] = ones @ pull * kept["sharpness"]
        g["mean0"][:] = kept["units"].T @ pull * kept["sharpness"]
        pull *= kept["ratio0"]
        g["sd0"][:] = w["sd0"] * (kept["squares0"].T @ pull) * kept["sharpness"]
        return torch.from_numpy(flat), None, None


def _uncertain(
    inputs: np.ndarray, mean: np.ndarray, sd: np.ndarray, like: Tensor, kept: Arrays, layer: str
) -> np.ndarray:
    """`uncertain_linear`, which keeps the inputs' squares, and the noise over its spread."""
    kept["squares" + layer] = squares = np.square(inputs)
    spread, noise = np.dot(squares, np.square(sd)), _normal(like, len(inputs), mean.shape[1])
    spread += 1e-20
    kept["ratio" + layer] = noise / np.sqrt(spread, out=spread)
    noise *= spread
    noise += np.dot(inputs, mean)
    return noise
