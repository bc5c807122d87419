"""Learn how the parameters of a dynamical system vary between subjects."""
