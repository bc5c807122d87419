"""ODE, SDE and spectral solvers."""

from .eager import UntracedWarning
from .ode.solve import solve_ode
from .sde.solve import solve_sde
from .spectral import HermiteBasis, SineBasis

__all__ = ["HermiteBasis", "SineBasis", "UntracedWarning", "solve_ode", "solve_sde"]
