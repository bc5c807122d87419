"""ODE, SDE and spectral solvers."""

from .eager import UntracedWarning
from .ode import solve_ode

__all__ = ["UntracedWarning", "solve_ode"]
