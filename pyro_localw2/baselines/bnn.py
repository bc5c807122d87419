"""The weight-uncertain network read as a Bayesian neural network."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from ..infer import AutoSNN
from ..model.plates import Message
from .applicability import NotApplicableError, require_likelihood


class AutoBNN(AutoSNN):
    """The network of `AutoSNN` as a guide for ``Trace_ELBO``, which then minimises

    ``KL(weights || Normal(0, prior_sd)) - E log p(data | parameters)``,

    with the shared sites at their posterior mode. The weights' prior stands in for that of the
    per-subject sites. The spread that it learns is doubt about one value for all subjects, so it
    shrinks as subjects are added. ``options`` are as for `AutoSNN`.
    """

    def __init__(self, model: Callable[..., Any], *, prior_sd: float = 1.0, **options: Any) -> None:
        if not 0 < prior_sd < math.inf:
            raise ValueError(f"prior_sd={prior_sd!r} must be positive and finite.")
        super().__init__(model, **options)
        self.prior_sd = prior_sd

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        if not self.ready:
            surveyed = require_likelihood(self.model, args, kwargs, self.plate, self.keep_prior)
            if discrete := [site.name for site in surveyed.sites if site.discrete]:
                raise NotApplicableError(
                    f"The network's weights give no gradient to the discrete sites {discrete}. "
                    "Use AutoSNN with LocalW2Loss()."
                )
        super().prepare(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self.prepare(*args, **kwargs)
        with _CancelPriors({site.name for site in self.population.varying}):
            values = super().forward(*args, **kwargs)
        if am_i_wrapped():
            pyro.factor(f"{self._pyro_name}.weights", self._divergence(), has_rsample=True)
        return values

    def _uncertain_weights(self) -> list[tuple[Tensor, Tensor]]:
        """The means and signed SDs of each layer. Biases and scales are plain parameters."""
        generator: Any = self.population.generator
        weights = {} if generator is None else generator.unpack()
        layers = [name.removeprefix("sd") for name in weights if name.startswith("sd")]
        return [(weights[f"mean{layer}"], weights[f"sd{layer}"]) for layer in layers]

    def _divergence(self) -> Tensor:
        """The Kullback-Leibler divergence of the weights from their prior."""
        total = self.population.loc.new_zeros(())
        for mean, sd in self._uncertain_weights():
            ratio = (sd.square() + 1e-20) / self.prior_sd**2
            total = total + torch.sum(ratio + (mean / self.prior_sd) ** 2 - 1 - ratio.log()) / 2
        return total

    def _root(self) -> Callable[..., Any]:
        return poutine.infer_config(super()._root(), _note_prior)


def _note_prior(msg: Message) -> Any:
    return {"prior": msg["fn"]}


class _CancelPriors(Messenger):
    """Give each per-subject draw the density of its prior, so that the two cancel in the ELBO."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self.names = names

    def _pyro_sample(self, msg: Message) -> None:
        if isinstance(draw := msg["fn"], Delta):
            cancelled = msg["name"] in self.names
            density = msg["infer"]["prior"].log_prob(draw.v) if cancelled else 0.0
            msg["fn"] = Delta(draw.v, density, draw.event_dim)
