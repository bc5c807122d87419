"""The methods that `compare` knows by name, and the settings that it tries for each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from pyro.infer import Trace_ELBO

from ..analysis import posterior
from ..infer import AutoSNN, LocalW2Loss, fit
from ..model.run import Model
from .applicability import NotApplicableError
from .bnn import AutoBNN
from .losses import MeanVarianceLoss, MMDLoss, MSELoss, TimeDecoupledW2Loss
from .posterior import fit_bayesian
from .wgan import WGANLoss

Fitter = Callable[..., Any]
"""``fitter(model, data, seed=seed, **settings)`` gives something with ``sample(n, seed=)``."""
Settings = dict[str, Any]

# Whole clouds at every time cost up to ten times more, for a gradient that is little better.
_SLICES = 8
_RATES = [{"learning_rate": rate} for rate in (0.02, 0.005, 0.08)]
_FIT_KEYWORDS = ("seed", "steps", "learning_rate", "batch_size")
_SITE_KEYWORDS = ("plate", "keep_prior")


@dataclass(frozen=True)
class Method:
    fitter: Fitter
    grid: Sequence[Settings] = field(default_factory=lambda: [{}])
    named: bool = True
    """Whether it is one of ours, which take ``plate`` and ``keep_prior``."""

    def candidates(self, fixed: Mapping[str, Any], budget: int) -> list[Settings]:
        """The first ``budget`` settings that still differ once the user's have been applied."""
        merged = [{**settings, **fixed} for settings in self.grid]
        return [x for index, x in enumerate(merged) if x not in merged[:index]][:budget]


def _taken(settings: Settings, names: Sequence[str]) -> Settings:
    return {name: settings.pop(name) for name in names if name in settings}


def _default(model: Model, data: Any, **settings: Any) -> Any:
    guide = AutoSNN(model, **_taken(settings, _SITE_KEYWORDS))
    usual: Settings = {"guide": guide, "progress": False}
    return fit(model, data, **usual | settings)


def _posterior(model: Model, data: Any, *, draws: int = 1000, **settings: Any) -> Any:
    fitted = _default(model, data, **settings)
    if fitted.likelihood is None:
        raise NotApplicableError(f"There is no likelihood, because {fitted.unrefined}.")
    return posterior(fitted, data, draws=draws, seed=fitted.seed)


def _with_loss(loss: Callable[..., Any], model: Model, data: Any, **settings: Any) -> Any:
    training = _taken(settings, (*_FIT_KEYWORDS, *_SITE_KEYWORDS))
    return _default(model, data, loss=loss(**settings), **training)


def _bnn(model: Model, data: Any, *, prior_sd: float = 1.0, **training: Any) -> Any:
    guide = AutoBNN(model, prior_sd=prior_sd, **_taken(training, _SITE_KEYWORDS))
    return fit(model, data, guide=guide, loss=Trace_ELBO(), progress=False, **training)


def _bayesian(population: str, algorithm: str) -> Method:
    fitter = partial(fit_bayesian, population=population, algorithm=algorithm)
    return Method(fitter, _RATES) if algorithm == "elbo" else Method(fitter)


METHODS = {
    "default": Method(_default),
    "local_w2": Method(partial(_with_loss, LocalW2Loss)),
    "w2": Method(partial(_with_loss, TimeDecoupledW2Loss, slices=_SLICES), _RATES),
    "mmd": Method(partial(_with_loss, MMDLoss, slices=_SLICES), _RATES),
    "mse": Method(partial(_with_loss, MSELoss), _RATES),
    "mean_variance": Method(partial(_with_loss, MeanVarianceLoss), _RATES),
    "wgan": Method(
        partial(_with_loss, WGANLoss),
        [
            {"learning_rate": 0.005, "critic_rate": 1e-3},
            {"learning_rate": 0.02, "critic_rate": 1e-2},
            {"learning_rate": 0.02, "critic_rate": 1e-5},
        ],
    ),
    "bnn": Method(_bnn, _RATES),
    "posterior": Method(_posterior),
    "pooled_elbo": _bayesian("pooled", "elbo"),
    "pooled_nuts": _bayesian("pooled", "nuts"),
    "hierarchical_elbo": _bayesian("hierarchical", "elbo"),
    "hierarchical_nuts": _bayesian("hierarchical", "nuts"),
}


def resolve(methods: str | Sequence[str] | Mapping[str, str | Fitter]) -> dict[str, Method]:
    """Each method by the label that it has in the results."""
    if isinstance(methods, str):
        methods = list(METHODS) if methods == "all" else [methods]
    pairs = methods.items() if isinstance(methods, Mapping) else [(x, x) for x in methods]
    from ..samplers.kernels import KERNELS  # only now, so that importing the package stays quick

    kinds = product(("pooled", "hierarchical"), KERNELS)
    known, resolved = METHODS | {"_".join(kind): _bayesian(*kind) for kind in kinds}, {}
    for label, method in pairs:
        if isinstance(method, str) and method in known:
            resolved[label] = known[method]
        elif callable(method) and isinstance(label, str) and not inspect.isclass(method):
            resolved[label] = Method(method, named=False)
        else:
            raise ValueError(
                f"{method!r} is not a known method. Choose from {list(METHODS)}, with any of "
                f"{list(KERNELS)} in place of nuts; or pass "
                "methods={'label': function}, with function(model, data, seed) returning a Fit."
            )
    if not resolved:
        raise ValueError(f"methods is empty. Choose from {list(METHODS)}.")
    return resolved
