from functools import partial

import pytest
from scipy import optimize, stats

import pyro_localw2 as lw
from benchmarks.intercepts import ROWS, fit, intercept, log_likelihood, maximum, study


def exact_end(data, place, inside, outside):
    objective = partial(log_likelihood, data)
    least = maximum(objective)[1] - stats.chi2(1).ppf(0.9) / 2
    return optimize.brentq(lambda x: maximum(objective, {place: x})[1] - least, inside, outside)


@pytest.mark.parametrize(("spelling", "place"), [("free", 0), ("centred", 1), ("noncentred", 1)])
def test_the_interval_is_that_of_the_closed_form(spelling, place):
    data = study(6, tau=3.0)
    found = lw.profile(fit(intercept(spelling), data), data, ROWS[spelling][place])
    ends = [exact_end(data, place, found.estimate, x) for x in (0.01 if place else -9, 9)]
    assert [found.low, found.high] == pytest.approx(ends, abs=0.015)
    assert found.table["delta_ofv"].min() == pytest.approx(0, abs=0.02)
    assert len(found.plot().lines[0].get_xdata()) == len(found.table)


def test_a_spread_that_may_be_zero_has_an_open_end():
    data = study(10, tau=0.0, seed=1)
    found = lw.profile(fit(intercept("free"), data), data, ("a", "sd"))
    assert (found.low, found.high) == pytest.approx((0, exact_end(data, 1, 0.02, 3)), abs=0.01)


def test_an_unknown_row_and_other_data_are_refused():
    found = fit(intercept("free"), study())
    with pytest.raises(ValueError, match=r"\['tau'\], but the rows are 'noise'"):
        lw.profile(found, study(), "tau")
    with pytest.raises(ValueError, match="other measurements"):
        lw.profile(found, study(seed=1), "noise")
