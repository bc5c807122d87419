"""The ODE solver's settings."""

from typing import NamedTuple


class Settings(NamedTuple):
    rtol: float
    atol: float
    max_step: float
    max_steps: int
    stiff: bool | None
    adjoint: bool | None
