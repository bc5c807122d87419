"""Adaptive ODE solvers, with doses and other events."""
