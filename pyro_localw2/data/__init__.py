"""Trajectories, doses and tables."""

from .doses import Doses
from .stepwise import Stepwise
from .trajectories import Trajectories

__all__ = ["Doses", "Stepwise", "Trajectories"]
