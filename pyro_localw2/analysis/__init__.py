"""Functions of a fit: uncertainty, individuals, checks, covariates, what-ifs and plots."""

from ..population.intervals import Interval
from .checks.goodness import GoodnessOfFit, goodness_of_fit
from .checks.predictive import PredictiveCheck, predictive_check
from .checks.residuals import residuals
from .criteria import LikelihoodRatio, criteria, likelihood_ratio
from .figures.diagnostics import (
    plot_covariates,
    plot_effects,
    plot_predictive_check,
    plot_residuals,
)
from .figures.population import plot_individuals, plot_losses, plot_marginals, plot_pairs
from .figures.report import report
from .identification import Identifiability, identifiability
from .inference.bayes import SharedPosterior, posterior
from .inference.planning import BetterDesign, Power, evaluate_design, optimise_design, power
from .inference.profiles import Profile, profile
from .posteriors import Individuals, individuals
from .scenarios import Cohort, Probability, probability, simulate
from .selection import Selection, select_covariates
from .uncertainty import Bootstrap, bootstrap
from .validation import CrossValidation, Score, cross_validate

__all__ = [
    "BetterDesign",
    "Bootstrap",
    "Cohort",
    "CrossValidation",
    "GoodnessOfFit",
    "Identifiability",
    "Individuals",
    "Interval",
    "LikelihoodRatio",
    "Power",
    "PredictiveCheck",
    "Probability",
    "Profile",
    "Score",
    "Selection",
    "SharedPosterior",
    "bootstrap",
    "criteria",
    "cross_validate",
    "evaluate_design",
    "goodness_of_fit",
    "identifiability",
    "individuals",
    "likelihood_ratio",
    "optimise_design",
    "plot_covariates",
    "plot_effects",
    "plot_individuals",
    "plot_losses",
    "plot_marginals",
    "plot_pairs",
    "plot_predictive_check",
    "plot_residuals",
    "posterior",
    "power",
    "predictive_check",
    "probability",
    "profile",
    "report",
    "residuals",
    "select_covariates",
    "simulate",
]
