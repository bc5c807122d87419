"""Other ways to learn a population from the same model, and `compare` to set them side by side."""

from .applicability import NotApplicableError
from .bnn import AutoBNN
from .comparing import compare
from .derived import hierarchical
from .losses import MeanVarianceLoss, MMDLoss, MSELoss, TimeDecoupledW2Loss
from .posterior import Posterior, fit_bayesian
from .results import Comparison
from .wgan import WGANLoss

__all__ = [
    "AutoBNN",
    "Comparison",
    "MMDLoss",
    "MSELoss",
    "MeanVarianceLoss",
    "NotApplicableError",
    "Posterior",
    "TimeDecoupledW2Loss",
    "WGANLoss",
    "compare",
    "fit_bayesian",
    "hierarchical",
]
