import numpy as np
import pytest

from pyro_localw2.population.intervals import wald_interval


def test_a_share_near_its_bound_has_wilsons_interval():
    share, trials = 0.98, 10
    error = (share * (1 - share) / trials) ** 0.5
    right = sorted(np.roots([1 + 3.84146 / trials, -2 * share - 3.84146 / trials, share**2]))
    assert wald_interval(share, error, 1e9, 0.95, "logit", False) == pytest.approx(right, abs=1e-4)
