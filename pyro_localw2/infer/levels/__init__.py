"""Random effects that a model picks by index, as in ``a[..., group]``."""
