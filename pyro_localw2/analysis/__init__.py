"""Functions of a fit: uncertainty, individuals, predictive checks, what-ifs and plots."""

from .posteriors import Individuals, individuals

__all__ = ["Individuals", "individuals"]
