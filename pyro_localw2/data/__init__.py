"""Trajectories, doses and tables."""

from .doses import Doses
from .stepwise import Stepwise
from .tables import read_table
from .trajectories import Trajectories

__all__ = ["Doses", "Stepwise", "Trajectories", "read_table"]
