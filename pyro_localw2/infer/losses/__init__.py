"""The losses that compare a study with simulations of it."""
