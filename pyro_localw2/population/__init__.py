"""Populations of parameters, which can be drawn from without a model."""
