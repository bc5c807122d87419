"""Functions of a fit: uncertainty, individuals, predictive checks, what-ifs and plots."""

from ..population.intervals import Interval
from .goodness import GoodnessOfFit, goodness_of_fit
from .identification import Identifiability, identifiability
from .plots import plot_individuals, plot_losses, plot_marginals, plot_pairs, plot_predictive_check
from .posteriors import Individuals, individuals
from .predictive import PredictiveCheck, predictive_check
from .scenarios import Cohort, Probability, probability, simulate
from .uncertainty import Bootstrap, bootstrap
from .validation import CrossValidation, Score, cross_validate

__all__ = [
    "Bootstrap",
    "Cohort",
    "CrossValidation",
    "GoodnessOfFit",
    "Identifiability",
    "Individuals",
    "Interval",
    "PredictiveCheck",
    "Probability",
    "Score",
    "bootstrap",
    "cross_validate",
    "goodness_of_fit",
    "identifiability",
    "individuals",
    "plot_individuals",
    "plot_losses",
    "plot_marginals",
    "plot_pairs",
    "plot_predictive_check",
    "predictive_check",
    "probability",
    "simulate",
]
