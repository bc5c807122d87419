"""What to do next: doses, forecasts, filters, rare failures and feedback control."""

from .assimilating import assimilate
from .control import Policy, Rollout, feedback_policy
from .dosing import Regimens, Target, attainment, best_dose
from .forecasting import Forecast, forecast
from .rare import RareProbability, rare_probability

__all__ = [
    "Forecast",
    "Policy",
    "RareProbability",
    "Regimens",
    "Rollout",
    "Target",
    "assimilate",
    "attainment",
    "best_dose",
    "feedback_policy",
    "forecast",
    "rare_probability",
]
