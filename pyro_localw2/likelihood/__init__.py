"""Each subject's posterior, and the marginal likelihood of a study with its derivatives.

Everything here is float64 on the CPU, in SDs of the priors. A *unit* is one subject in one of the
``C`` combinations of classes, and its number is ``subject * C + combination``. A *point* holds a
subject's ``d`` continuous values, and a *patch* is a Gaussian that covers one mode of a unit.
"""
