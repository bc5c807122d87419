"""Population guides, the losses that train them, and `fit`."""

from ..model.observe import observe
from .autoguides import AutoGaussianPopulation, AutoParticles, AutoSNN
from .estimates import Likelihood
from .fitting import as_fit, fit
from .loading import load
from .losses.local import LocalKLLoss, LocalW2Loss
from .result import Fit

__all__ = [
    "AutoGaussianPopulation",
    "AutoParticles",
    "AutoSNN",
    "Fit",
    "Likelihood",
    "LocalKLLoss",
    "LocalW2Loss",
    "as_fit",
    "fit",
    "load",
    "observe",
]
