"""Kernels for Pyro's ``MCMC``, and sequential Monte Carlo."""

from .kernels import (
    BouncyParticle,
    ForwardEventChain,
    LeapPoint,
    MetricLangevin,
    UnderdampedLangevin,
    ZigZag,
)
from .tempering import SMC, SimulatedTempering

__all__ = [
    "SMC",
    "BouncyParticle",
    "ForwardEventChain",
    "LeapPoint",
    "MetricLangevin",
    "SimulatedTempering",
    "UnderdampedLangevin",
    "ZigZag",
]
