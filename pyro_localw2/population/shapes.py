"""Populations with a density: Gaussians, a skewed one, and mixtures."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from .even import Even
from .gaussians import Gaussians
from .generator import Packed


class Density(NamedTuple):
    """Gaussian mixtures, of which a single one may be bent along each axis.

    The bend is the sinh-arcsinh of Jones and Pewsey, Biometrika 96 (2009) 761, here with the
    median and the density there held: with ``v`` in SDs from the median, the Normal variable is
    ``(sinh(tail * asinh(v / tail) - skew) + sinh(skew)) / cosh(skew)``.
    """

    base: Gaussians
    skew: Tensor | None = None
    tail: Tensor | None = None

    def log_prob(self, points: Tensor) -> Tensor:
        """``(U, K)``, of ``(U, K, d)`` points."""
        if self.skew is None or self.tail is None:
            return self.base.log_prob(points)
        mean, sd = self.base.mean, self.base.root.norm(dim=-1)
        v = (points - mean) / (sd * self.tail)
        angle = (self.tail * v.asinh() - self.skew).clamp(-30, 30)
        normal = (angle.sinh() + self.skew.sinh()) / self.skew.cosh()
        volume = (angle.cosh() / self.skew.cosh()).log() - v.square().log1p() / 2
        return self.base.log_prob(mean + sd * normal) + volume.sum(-1)

    def bend(self, points: Tensor) -> Tensor:
        """From ``(U, K, d)`` draws of ``base`` to draws of the density."""
        if self.skew is None or self.tail is None:
            return points
        mean, sd = self.base.mean, self.base.root.norm(dim=-1)
        angle = ((points - mean) / sd * self.skew.cosh() - self.skew.sinh()).asinh()
        return mean + sd * self.tail * ((angle + self.skew) / self.tail).sinh()


@dataclass(frozen=True)
class Form:
    """What a `Shape` is free to learn, beyond means that are linear in the covariates, and SDs."""

    correlated: bool = False
    by_class: bool = False
    """The means depend on the discrete sites."""
    fanned: bool = False
    """The log SDs are linear in whatever the means are."""
    skewed: bool = False
    components: int = 1
    """Those of a mixture have their own means and SDs, and share their correlations."""
    apart: tuple[int, ...] = ()
    """The coordinates that are independent of all others, though the rest are correlated."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "apart", tuple(self.apart))  # a file has a list

    def coupled(self, width: int) -> Tensor:
        """Which coordinates are correlated with each other."""
        return torch.tensor([self.correlated and i not in self.apart for i in range(width)]).bool()

    def __str__(self) -> str:
        kind = "skewed" if self.skewed else "Gaussian"
        kind = f"mixture of {self.components}" if self.components > 1 else kind
        extras = {"by class": self.by_class, "varying spread": self.fanned}
        dependence = "correlated" if self.correlated else "independent"
        dependence += " in part" if self.apart else ""
        return ", ".join([kind, dependence, *(name for name in extras if extras[name])])

    def describe(self) -> dict[str, int | tuple[int, ...]]:
        return asdict(self)


class Parametric(Packed):
    """A generator with a density, as a function of its weights or of a batch of others."""

    centre_name: str
    spread_name: str
    """The groups of weights that move it and stretch it."""

    def density(self, inputs: Tensor, weights: Tensor) -> Density:
        """Its density at ``(U, inputs)``, for ``(1 or U, size)`` weights."""
        raise NotImplementedError

    def free(self, covariates: Tensor, classes: Tensor) -> Tensor:
        """Which weights are learned, given masks of the inputs of each kind that can be."""
        raise NotImplementedError

    def moments(self, w: dict[str, Array]) -> tuple[Array, Array]:
        """The ``(B, width)`` means and SDs at inputs of 0, for a batch of its groups of weights."""
        raise NotImplementedError

    def rescale(self, w: dict[str, Array], shift: Array, stretch: Array) -> None:
        """Change those weights, so that they draw ``(x - shift) / stretch`` in place of ``x``."""
        raise NotImplementedError


class Shape(Parametric):
    """Starts as the prior, a standard Normal."""

    centre_name, spread_name = "mean", "log_sd"

    def __init__(self, width: int, inputs: int, form: Form) -> None:
        super().__init__()
        self.width, self.form, more = width, form, form.components - 1
        sizes = dict.fromkeys(("mean", "log_sd", "skew", "log_tail"), (width,))
        initial = {name: torch.zeros(size) for name, size in sizes.items()}
        initial |= {name: torch.zeros(inputs, width) for name in ("slope", "fan")}
        initial |= {name: torch.zeros(more, width) for name in ("offset", "stretch")}
        self.pack(**initial, mix=torch.zeros(width, width), logit=torch.zeros(more))

    def density(self, inputs: Tensor, weights: Tensor) -> Density:
        w, form = self.unpack(weights), self.form
        mean, log_weight = w["mean"][:, None], weights.new_zeros(1, 1)
        root = torch.diag_embed(w["log_sd"].exp())
        root = (root + w["mix"].tril(-1) if form.correlated else root)[:, None]
        if inputs.shape[1]:
            mean = mean + inputs[:, None] @ w["slope"]
        if form.fanned:
            root = root * (inputs[:, None] @ w["fan"] / 2).exp()[..., None]
        if form.components > 1:
            pad = torch.nn.functional.pad
            log_weight = pad(w["logit"], (1, 0)).log_softmax(-1)
            mean = mean + pad(w["offset"], (0, 0, 1, 0))
            root = root * pad(w["stretch"], (0, 0, 1, 0)).exp()[..., None]
        base = Gaussians(log_weight, mean, root)
        if form.skewed:
            return Density(base, w["skew"][:, None], w["log_tail"].exp()[:, None])
        return Density(base)

    def rsample(self, inputs: Tensor, even: Even | None = None) -> tuple[Tensor, Tensor | None]:
        density = self.density(inputs, self.weights[None])
        if even is None:
            normal = inputs.new_empty(len(inputs), 1, self.width).normal_()
            uniform = torch.rand_like(normal[..., 0])
        else:
            uniform, normal = even.uniform(inputs), even.normal(self.width, inputs)[:, None]
        component = density.base.choose(uniform)
        drawn = density.bend(density.base.place(component, normal))[:, 0]
        log_weight = density.base.log_weight[0, component[:, 0]]
        return drawn, log_weight if self.form.components > 1 else None

    def free(self, covariates: Tensor, classes: Tensor) -> Tensor:
        mask, form = torch.ones_like(self.weights, dtype=torch.bool), self.form
        parts, inputs = self.unpack(mask), (covariates | (classes & form.by_class))[:, None]
        coupled = form.coupled(self.width).to(mask.device)
        parts["mix"].copy_(parts["mix"].tril(-1) & coupled & coupled[:, None])
        parts["slope"] &= inputs
        parts["fan"] &= inputs & form.fanned
        parts["skew"] &= form.skewed
        parts["log_tail"] &= form.skewed
        return mask

    def moments(self, w: dict[str, Array]) -> tuple[Array, Array]:
        lower = np.tril(w["mix"], -1) * self.form.correlated
        sd = np.sqrt(np.exp(2 * w["log_sd"]) + np.square(lower).sum(2))
        if self.form.skewed:
            nodes, shares = np.polynomial.hermite_e.hermegauss(40)
            skew, tail = w["skew"][:, None], np.exp(w["log_tail"])[:, None]
            angle = np.arcsinh(nodes[:, None] * np.cosh(skew) - np.sinh(skew))
            offsets, widths = sd[:, None] * tail * np.sinh((angle + skew) / tail), 0.0
            shares = shares[:, None] / shares.sum()
        else:
            first = [(0, 0), (1, 0), (0, 0)]
            offsets = np.pad(w["offset"], first)
            widths = sd[:, None] * np.exp(np.pad(w["stretch"], first))
            odds = np.exp(np.pad(w["logit"][..., None], first))
            shares = odds / odds.sum(1, keepdims=True)
        mean = (shares * offsets).sum(1)
        variance = (shares * ((offsets - mean[:, None]) ** 2 + widths**2)).sum(1)
        return w["mean"] + mean, np.sqrt(variance)

    def rescale(self, w: dict[str, Array], shift: Array, stretch: Array) -> None:
        w["mean"] = (w["mean"] - shift) / stretch
        w["log_sd"], w["mix"] = w["log_sd"] - np.log(stretch), w["mix"] / stretch[..., None]
        w["slope"], w["offset"] = (w[name] / stretch[:, None] for name in ("slope", "offset"))

    def with_form(self, form: Form) -> "Shape":
        """A shape that starts as near this one as it can. A new mixture is yet to be spread out."""
        twin = Shape(self.width, len(self.unpack()["slope"]), form).to(self.weights)
        with torch.no_grad():
            old, new = self.unpack(), twin.unpack()
            for name in (name for name in old if old[name].shape == new[name].shape):
                new[name].copy_(old[name])
            if self.form.correlated and (form.apart or not form.correlated):
                root = (old["mix"].tril(-1) + old["log_sd"].exp().diag()).double()
                coupled = form.coupled(self.width).to(root)
                kept = (coupled * coupled[:, None]).fill_diagonal_(1 + 1e-12)
                root = torch.linalg.cholesky(root @ root.T * kept)
                new["log_sd"].copy_(root.diagonal().log())
                new["mix"].copy_(root.tril(-1))
        return twin
