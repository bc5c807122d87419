import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from pyro_localw2.model.bound import bind
from pyro_localw2.model.study import Study
from pyro_localw2.model.subjects import Subjects

TIMES = torch.linspace(0, 2, 4)


def line(data, tilted=False):
    noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
    tilt = pyro.sample("tilt", dist.Normal(0.0, 1.0)) * data.covariates["idle"] if tilted else 0
    with pyro.plate("subjects", len(data)):
        a, b = pyro.sample("a", dist.Normal(0.0, 1.0)), pyro.sample("b", dist.LogNormal(0.0, 1.0))
        mean = (a + tilt)[..., None] + b[..., None] * data.times
        lw.observe("y", dist.Normal(mean, noise[..., None]), data)


def gaussian(data, **kwargs):
    guide = lw.AutoGaussianPopulation(line, correlated=False)
    return lw.fit(line, data, guide=guide, steps=20, seed=0, progress=False, kwargs=kwargs)


@pytest.fixture(scope="module")
def study():
    torch.manual_seed(0)
    weight, arm = 70 * (0.3 * torch.randn(90)).exp(), torch.arange(90) % 3
    a = 1 + 0.8 * (arm == 2) + 0.3 * torch.randn(90)
    b = 2 * (weight / 70) ** 0.75 * (0.2 * torch.randn(90)).exp()
    values = a[:, None] + b[:, None] * TIMES + 0.01 * torch.randn(90, 4)
    covariates = {"weight": weight, "arm": ["abc"[i] for i in arm], "idle": torch.randn(90)}
    covariates |= {"pounds": 2.2 * weight, "site": torch.ones(90)}
    data = lw.Trajectories(TIMES, values[..., None], covariates=covariates)
    return gaussian(data), data, a, b


def test_with_exact_data_the_search_is_least_squares(study, tmp_path):
    fit, data, a, b = study
    found = lw.select_covariates(fit, data, ["weight", "arm", "idle"], log=["weight"])
    table = found.table.set_index(["site", "covariate"]).sort_index()
    assert set(table[table["selected"]].index) == {("a", "arm"), ("b", "weight")}
    truth = stats.linregress(data.covariates["weight"].log(), b.log())
    assert table.loc[("b", "weight"), "effect"].item() == pytest.approx(truth.slope, abs=0.01)
    assert table.loc[("b", "weight"), "se"].item() == pytest.approx(truth.stderr, rel=0.2)
    means = np.array([a[i::3].mean() for i in range(3)])
    assert table.loc[("a", "arm"), "effect"].to_numpy() == pytest.approx(
        means[1:] - means[0], abs=0.01
    )
    assert table.loc[("a", "idle"), "se"].item() == pytest.approx(0.3 / 90**0.5, rel=0.25)
    assert lw.likelihood_ratio(fit, found.fit).df == 3
    assert found.reference == {"weight": 70, "arm": "a"}
    typical = found.fit.estimates().xs("median", level="statistic")
    expected = [means[0], np.exp(truth.intercept) * 70**truth.slope]
    assert typical.estimate.tolist() == pytest.approx(expected, rel=0.01)
    assert typical.se["a"] == pytest.approx(0.3 / 30**0.5, rel=0.25)
    found.fit.save(tmp_path / "fit")
    loaded = lw.load(tmp_path / "fit", line)
    light, heavy = (
        loaded.sample(4000, covariates={"weight": x, "arm": "a"}, seed=0) for x in (50, 100)
    )
    assert float((heavy["b"] / light["b"]).median()) == pytest.approx(2**truth.slope, rel=0.01)
    assert torch.equal(heavy["a"], light["a"])
    refits = lw.bootstrap(loaded, data, 6, seed=0, progress=False).summary()
    assert 1 < (refits.loc[("b", "effect of weight"), "high"] - truth.slope) / truth.stderr < 4
    assert len(lw.plot_effects(found).get_yticks()) == 8


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        (["weight", "site"], r"\['site'\] are constant"),
        (["weight", "idle", "pounds"], r"\['weight', 'pounds'\] are collinear"),
        (["height"], r"\['height'\] are missing"),
        ({"c": ["weight"]}, "the sites that vary are"),
    ],
)
def test_candidates_that_cannot_be_tried_are_named(study, candidates, message):
    with pytest.raises(ValueError, match=message):
        lw.select_covariates(*study[:2], candidates)


def test_a_category_of_which_nobody_was_measured_has_no_effect(study):
    _, data, a, _ = study
    data = data.replace(values=data.values.index_fill(0, torch.arange(0, 90, 3), torch.nan))
    with pytest.warns(UserWarning, match="no measurements"):
        found = lw.select_covariates(fit := gaussian(data), data, {"a": ["arm"]})
    assert found.table.effect.tolist() == pytest.approx(
        [float(a[2::3].mean() - a[1::3].mean())], abs=0.01
    )
    assert lw.likelihood_ratio(fit, found.fit).df == 1
    with pytest.raises(ValueError, match="No fitted subject has arm='a'"):
        lw.simulate(found.fit, data[0])


def test_ctrl_c_in_the_final_fit_stops_the_search(study, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pyro_localw2.infer.stages.record", interrupt)
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="interrupted"):
        lw.select_covariates(*study[:2], {"b": ["weight"]})


def test_a_spread_that_can_only_grow_halves_the_p_value():
    def level(data, varies):
        noise, mean = (pyro.sample(name, dist.LogNormal(0.0, 1.0)) for name in ("noise", "mean"))
        tau = pyro.sample("tau", dist.LogNormal(-1.0, 1.0)) if varies else 0
        with pyro.plate("subjects", len(data)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0), infer={"keep_prior": True}) if varies else 0
            centre = (mean + tau * z + torch.zeros(len(data)))[..., None] + 0 * TIMES
            lw.observe("y", dist.Normal(centre, noise[..., None]), data)

    data = lw.Trajectories(TIMES, 1 + 0.5 * torch.randn(30, 1, 1) + torch.randn(30, 4, 1))
    fits = [lw.fit(level, data, seed=0, progress=False, kwargs={"varies": x}) for x in (0, 1)]
    test = lw.likelihood_ratio(*fits)
    assert test.statistic > 0 and test.p_value == pytest.approx(
        stats.chi2.sf(test.statistic, 1) / 2
    )


def test_a_digest_knows_the_measurements_and_how_they_were_censored():
    def digest(values, times=(1.0, 2.0), event=False, **limits):
        def model(data):
            with pyro.plate("subjects", len(data)):
                level = torch.ones(len(data), 2)
                lw.observe("y", lw.Hazard(level, 1.0) if event else dist.Normal(level, 1.0), data)

        data = lw.Trajectories(times, np.array(values, dtype=float)[..., None], **limits)
        return Study(bind(model, Subjects.of(data), {}, "subjects", {}, None).plain.sites).digest()

    values = [[0, 1], [1, 1]]
    assert digest(values) == digest([[1, 1], [np.nan] * 2, [0, 1]], times=(60, 120), lower=-1)
    others = [digest([[np.nan, 1], [1, 1]]), digest([[1, 0], [1, 1]]), digest(values, lower=0)]
    others += [digest(values, lower=0, limit=-1), *(digest(values, (1, t), True) for t in (2, 3))]
    assert len({digest(values), *others}) == 7


def test_nested_fits_are_tested_as_a_regression_would(study):
    fit, data, a, _ = study
    full = gaussian(data, tilted=True)
    expected = -90 * np.log(1 - stats.pearsonr(a, data.covariates["idle"])[0] ** 2)
    test = lw.likelihood_ratio(fit, full)
    assert (test.df, test.statistic) == (1, pytest.approx(expected, abs=0.15))
    assert lw.criteria({"plain": fit, "tilted": full})["parameters"].tolist() == [5, 6]
    with pytest.raises(ValueError, match="reduced one first"):
        lw.likelihood_ratio(full, fit)
    with pytest.raises(ValueError, match="not of the same measurements"):
        lw.criteria([fit, gaussian(data.replace(values=data.values.flip(1)))])
    with pytest.raises(ValueError, match="of other measurements"):
        lw.bootstrap(fit, data.replace(values=2 * data.values))


def test_effects_that_pass_for_correlations_are_found_together():
    def model(data):
        with pyro.plate("subjects", len(data)):
            sites = [pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "abcd"]
            lw.observe("y", dist.Normal(torch.stack(sites, -1), 0.1), data)

    age = torch.randn(60)
    values = age[:, None] + 0.7 * torch.randn(60, 1) + 0.3 * torch.randn(60, 4)
    data = lw.Trajectories(TIMES, values[..., None], covariates={"age": age})
    fit = lw.fit(model, data, guide=lw.AutoGaussianPopulation(model), seed=0, progress=False)
    table = lw.select_covariates(fit, data, ["age"]).table
    assert table["selected"].all()
    slopes = [stats.linregress(age, x).slope for x in values.T]
    assert table["effect"].tolist() == pytest.approx(slopes, abs=0.02)
