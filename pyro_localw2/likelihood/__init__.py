"""Each subject's posterior, and the marginal likelihood of a study with its derivatives.

A subject has ``L = sum_c integral p(y | x, c, shared) p(x, c | weights) dx``, which adaptive
quadrature takes as a sum over nodes. Everything is float64 on the CPU, in SDs of the priors.

- A *point* ``x`` holds a subject's ``d`` continuous values.
- A *unit* is a subject in one of the ``C`` combinations of classes: number ``subject * C + c``.
- A *patch* is a Gaussian that covers one mode of a unit. There are ``R``, of ``K`` nodes each.
- ``at`` is the `Parameters` at which anything is evaluated: ``P`` weights and shared values.
- A *move* is a shared value that only shifts or stretches the points, and a *pin* holds a site
  standard where such values stand for its mean or SD.
- A *pull* is the penalty of fixed rows and priors.
"""
