"""Each subject's posterior, and the marginal likelihood of a study. It needs no gradient.

Everything here is float64 on the CPU, in SDs of the priors. A *unit* is one subject in one
combination of classes; ``U`` units run through the ``N`` subjects once for each combination.
"""
