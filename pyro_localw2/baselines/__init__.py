"""Other ways to learn a population from the same model, and `compare` to set them side by side."""

from .applicability import NotApplicableError
from .bnn import AutoBNN
from .comparing import compare
from .losses import MeanVarianceLoss, MMDLoss, MSELoss, TimeDecoupledW2Loss
from .models import hierarchical
from .posterior import Posterior, fit_bayesian
from .resources import Cost
from .results import Comparison, Outcome
from .wgan import WGANLoss

__all__ = [
    "AutoBNN",
    "Comparison",
    "Cost",
    "MMDLoss",
    "MSELoss",
    "MeanVarianceLoss",
    "NotApplicableError",
    "Outcome",
    "Posterior",
    "TimeDecoupledW2Loss",
    "WGANLoss",
    "compare",
    "fit_bayesian",
    "hierarchical",
]
