"""Population guides, the losses that train them, and `fit`."""

from ..data.summaries import Summaries
from ..model.observe import observe
from ..model.occasions import by_occasion
from ..model.outcomes import Hazard
from .autoguides import AutoGaussianPopulation, AutoParticles, AutoSNN
from .estimates import Likelihood
from .fitting import as_fit, fit
from .loading import load
from .losses.local import LocalKLLoss, LocalW2Loss
from .result import Fit
from .stated import from_model

__all__ = [
    "AutoGaussianPopulation",
    "AutoParticles",
    "AutoSNN",
    "Fit",
    "Hazard",
    "Likelihood",
    "LocalKLLoss",
    "LocalW2Loss",
    "Summaries",
    "as_fit",
    "by_occasion",
    "fit",
    "from_model",
    "load",
    "observe",
]
