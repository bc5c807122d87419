"""The benchmark systems, each with its true population."""

from .eye import ocular
from .fields import parabolic_pde, stochastic_heat
from .jumps import jump_diffusion, unknown_diffusion
from .predator_prey import lotka_volterra
from .problem import Problem, Published

__all__ = [
    "Problem",
    "Published",
    "jump_diffusion",
    "lotka_volterra",
    "ocular",
    "parabolic_pde",
    "stochastic_heat",
    "unknown_diffusion",
]
