from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from benchmarks.intercepts import (
    ROWS,
    fit,
    intercept,
    log_likelihood,
    log_prior,
    maximum,
    study,
    values,
)

DATA = study()


@pytest.mark.parametrize(
    ("spelling", "place"),
    [("free", 0), ("free", 1), ("centred", 1), ("noncentred", 0), ("kept", 2)],
)
def test_a_fixed_row_gives_the_maximum_over_the_others(spelling, place):
    found = fit(intercept(spelling), DATA, fixed={ROWS[spelling][place]: 1.5})
    right, value = maximum(partial(log_likelihood, DATA), {place: 1.5})
    assert values(found, spelling) == pytest.approx(right, abs=0.02)
    assert found.likelihood.value == pytest.approx(value, abs=0.03)
    assert (found.likelihood.parameters, found.converged) == (2, True)
    assert [x > 0 for x in values(found, spelling, "se")] == [i != place for i in range(3)]


def test_a_fixed_median_holds_under_the_default_guide_in_the_file_and_in_refits(
    model, data, tmp_path
):
    held = {("b", "median"): 1.4, ("a, b", "correlation"): 0.3, "noise": 0.1}
    lw.fit(model, data[:40], fixed=held, seed=0, progress=False).save(tmp_path / "x.fit")
    found = lw.load(tmp_path / "x.fit", model)
    for each in (found, *lw.bootstrap(found, data[:40], 3, seed=0, progress=False).refits):
        assert each.summary()["median"][["b", "noise"]].tolist() == pytest.approx(
            [1.4, 0.1], rel=3e-3
        )
        assert each.correlation().loc["a", "b"] == pytest.approx(0.3, abs=0.01)


def test_a_fixed_row_removes_a_redundancy():
    def model(data):
        gain = pyro.sample("gain", dist.LogNormal(0.0, 1.0))[..., None]
        dose = pyro.sample("dose", dist.LogNormal(0.0, 1.0))[..., None]
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))[..., None]
            lw.observe("y", dist.Normal(a + 0 * data.times, gain * dose), data)

    found = fit(model, DATA, fixed={"gain": 4.0})
    noise = maximum(partial(log_likelihood, DATA))[0][2]
    assert found.converged and not found.notices
    assert found.estimates().estimate["dose", "value"] == pytest.approx(noise / 4, rel=0.01)


def test_a_spread_fixed_at_zero_gives_the_pooled_model():
    found = fit(intercept("free"), DATA, fixed={("a", "sd"): 0})
    pooled = stats.norm(DATA.values.mean(), DATA.values.std(correction=0))
    assert found.likelihood.value == pytest.approx(pooled.logpdf(DATA.values).sum(), abs=0.05)


@pytest.mark.parametrize(
    ("fixed", "words"),
    [
        ({"a": 1.0}, r"\['a'\], but the rows are 'noise', \('a', 'median'\), \('a', 'sd'\)"),
        ({"noise": -1.0}, "outside 0 to inf"),
        ({"noise": np.nan}, "must be finite"),
    ],
)
def test_a_bad_fixed_row_is_named(fixed, words):
    with pytest.raises(ValueError, match=words):
        fit(intercept("free"), DATA, fixed=fixed)


def test_a_row_that_the_model_fixes_cannot_be_held_elsewhere():
    with pytest.raises(ValueError, match="the model fixes them itself"):
        fit(intercept("noncentred"), DATA, fixed={("z", "sd"): 2.0})


def test_knowledge_is_never_dropped_where_there_is_no_likelihood():
    def model(data):
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))[..., None]
            lw.observe("y", dist.Delta(a + 0 * data.times), data)

    with pytest.raises(ValueError, match="observed without noise"):
        fit(model, DATA, fixed={("a", "median"): 1.0})


@pytest.mark.parametrize("spelling", ["centred", "noncentred"])
def test_with_priors_the_estimate_is_the_posteriors_mode(spelling):
    few = study(5, mu=8.0, tau=5.0, noise=2.0)
    found = fit(intercept(spelling), few, priors=True)
    right = maximum(lambda *x: log_likelihood(few, *x) + log_prior(*x))[0]
    assert abs(right[0] - maximum(partial(log_likelihood, few))[0][0]) > 0.3
    assert values(found, spelling) == pytest.approx(right, abs=0.06)
    assert not found.notices


def test_an_earlier_fit_as_the_prior_is_nearly_the_fit_of_both_studies():
    both, model = study(108, seed=1), intercept("free")
    found = fit(model, both[100:], priors=fit(model, both[:100]))
    whole = fit(model, both)
    assert values(found, "free") == pytest.approx(values(whole, "free"), abs=0.015)
    assert values(found, "free", "se") == pytest.approx(values(whole, "free", "se"), rel=0.12)
    assert not found.notices


def test_a_prior_that_conflicts_with_the_data_is_reported():
    model = intercept("kept")
    with pytest.warns(UserWarning, match="prior conflicts with the data.*'mu' by"):
        fit(model, study(mu=15.0, tau=0.5), priors=True)
    with pytest.warns(UserWarning, match="prior conflicts with the data.*'noise' by"):
        fit(model, study(noise=2.0), priors=fit(model, study(60, seed=1)))


def test_a_conflict_in_a_centre_does_not_blame_the_spread():
    model = intercept("free")
    with pytest.warns(UserWarning) as caught:
        fit(model, study(40, mu=5.0), priors=fit(model, study(40, seed=1)))
    (text,) = (str(x.message) for x in caught if "conflicts" in str(x.message))
    assert "('a', 'median') by" in text and "'sd'" not in text


@pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
@pytest.mark.parametrize("spelling", ["free", "noncentred"])
def test_a_fixed_spread_is_not_met_by_a_far_and_empty_tail(spelling):
    data, fixed = study(60), {ROWS[spelling][1]: 3.0}
    found = fit(intercept(spelling), data, fixed=fixed, guide=None)
    assert found.likelihood.value == pytest.approx(
        maximum(partial(log_likelihood, data), {1: 3.0})[1], abs=0.1
    )


def test_prior_weight_counts_as_so_many_subjects_from_the_priors():
    def model(data):
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(3.0, 1.0))[..., None]
            lw.observe("y", dist.Normal(a + 0 * data.times, 0.1), data)

    data = study(30, noise=0.1)
    found = fit(model, data, loss=lw.LocalW2Loss(prior_weight=10), refine=True)
    mean = float(30 * torch.mean(data.values) + 10 * 3) / 40
    assert found.estimates().estimate["a", "median"] == pytest.approx(mean, abs=0.02)
