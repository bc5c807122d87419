"""Learn how the parameters of a dynamical system vary between subjects."""

from importlib import import_module
from types import ModuleType

from . import analysis, baselines, decisions, formats, library, problems
from .analysis import (
    bootstrap,
    criteria,
    cross_validate,
    evaluate_design,
    goodness_of_fit,
    identifiability,
    individuals,
    likelihood_ratio,
    optimise_design,
    plot_covariates,
    plot_effects,
    plot_individuals,
    plot_losses,
    plot_marginals,
    plot_pairs,
    plot_predictive_check,
    plot_residuals,
    posterior,
    power,
    predictive_check,
    probability,
    profile,
    report,
    residuals,
    select_covariates,
    simulate,
)
from .baselines import compare
from .data import Doses, Stepwise, Trajectories, read_table
from .decisions import (
    Target,
    assimilate,
    attainment,
    best_dose,
    feedback_policy,
    forecast,
    rare_probability,
)
from .dynamics import HermiteBasis, SineBasis, UntracedWarning, solve_ode, solve_sde
from .infer import (
    AutoGaussianPopulation,
    AutoParticles,
    AutoSNN,
    Fit,
    Likelihood,
    LocalKLLoss,
    LocalW2Loss,
    Summaries,
    as_fit,
    fit,
    from_model,
    load,
)
from .library import search
from .model.observe import observe
from .model.occasions import by_occasion
from .model.outcomes import Hazard
from .transport import (
    Paths,
    Projections,
    Sinkhorn,
    SortedIncrements,
    TimeSlices,
    count_modes,
    local_w2,
    published_error,
    scaled_error,
)

__all__ = [
    "AutoGaussianPopulation",
    "AutoParticles",
    "AutoSNN",
    "Doses",
    "Fit",
    "Hazard",
    "HermiteBasis",
    "Likelihood",
    "LocalKLLoss",
    "LocalW2Loss",
    "Paths",
    "Projections",
    "SineBasis",
    "Sinkhorn",
    "SortedIncrements",
    "Stepwise",
    "Summaries",
    "Target",
    "TimeSlices",
    "Trajectories",
    "UntracedWarning",
    "analysis",
    "as_fit",
    "assimilate",
    "attainment",
    "baselines",
    "best_dose",
    "bootstrap",
    "by_occasion",
    "compare",
    "count_modes",
    "criteria",
    "cross_validate",
    "decisions",
    "evaluate_design",
    "feedback_policy",
    "fit",
    "forecast",
    "formats",
    "from_model",
    "goodness_of_fit",
    "identifiability",
    "individuals",
    "library",
    "likelihood_ratio",
    "load",
    "local_w2",
    "observe",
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
    "problems",
    "profile",
    "published_error",
    "rare_probability",
    "read_table",
    "report",
    "residuals",
    "scaled_error",
    "search",
    "select_covariates",
    "simulate",
    "solve_ode",
    "solve_sde",
]


def __getattr__(name: str) -> ModuleType:
    """These layers are imported when they are first used."""
    if name not in ("samplers", "regression"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)
