"""Population guides, the losses that train them, and `fit`."""

from .autoguides import AutoGaussianPopulation, AutoParticles, AutoSNN
from .fitting import fit
from .loading import load
from .loss import LocalKLLoss, LocalW2Loss
from .observe import observe
from .result import Fit

__all__ = [
    "AutoGaussianPopulation",
    "AutoParticles",
    "AutoSNN",
    "Fit",
    "LocalKLLoss",
    "LocalW2Loss",
    "fit",
    "load",
    "observe",
]
