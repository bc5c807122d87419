"""The likelihood stage as users meet it."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_localw2 as lw
from pyro_localw2.infer.refining.stage import Refinement

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
TIMES = torch.linspace(0.25, 4, 6)


def scores(count):
    return torch.special.ndtri((torch.randperm(count) + 0.5) / count)


def study(k, noise=0.1):
    values = 10 * torch.exp(-k[:, None] * TIMES) + noise * torch.randn(len(k), len(TIMES))
    return lw.Trajectories(TIMES, values[..., None])


def decay_of(rate=lambda: pyro.sample("k", dist.LogNormal(0.0, 0.7)), family=dist.Normal):
    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
        with pyro.plate("subjects", len(data)):
            level = 10 * torch.exp(-rate()[..., None] * data.times)
            lw.observe("y", family(level, noise[..., None]), data)

    return model


def fit(model, *args, **options):
    return lw.fit(model, *args, **{"steps": 10, "seed": 0, "progress": False} | options)


@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ("Gaussian", lambda z: 0.5 * (0.3 * z).exp()),
        ("skewed", lambda z: 0.3 * (0.3 * (0.7 * z).exp()).exp()),
        ("mixture of 2", lambda z: torch.where(torch.arange(150) < 50, 0.3, 1.0) * (0.1 * z).exp()),
    ],
)
def test_the_data_choose_the_shape(shape, k):
    own = k(scores(150))
    result = fit(decay_of(), study(own))
    shapes = result.likelihood.shapes
    assert result.converged and result.likelihood.shape.startswith(shape)
    assert "network" in shapes.index and shapes["bic"].idxmin() == shapes["chosen"].idxmax()
    assert lw.scaled_error(own.log(), result.sample(9000, seed=0)["k"].log()) < 0.03
    assert result.guide.median()["k"] == pytest.approx(result.summary().loc["k", "median"], 1e-3)


def test_a_ring_gets_the_whole_of_transport_and_keeps_the_network():
    angle = 2 * math.pi * torch.rand(150)
    own = torch.stack([angle.cos(), angle.sin()], 1) * (1 + 0.08 * torch.randn(150, 1))

    def model(y):
        with pyro.plate("subjects", len(y)):
            x = pyro.sample("x", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("y", dist.Normal(x, 0.03).to_event(1), obs=y)

    result = fit(model, own, steps=None)
    assert result.likelihood.shape == "network" and len(result.losses) > 300
    assert (result.sample(4000)["x"].norm(dim=1) < 0.5).float().mean() < 0.03
    error = result.estimates().loc[("x[0]", "sd"), "se"]
    assert error == pytest.approx(0.25 / 150**0.5, rel=0.3)  # that of the SD of a cosine


def test_the_default_fit_stops_transport_early_prints_and_saves_its_table(fitted, tmp_path):
    assert len(fitted.losses) < 100 and fitted.likelihood.shape == "Gaussian, correlated"
    assert all(word in repr(fitted) for word in ("OFV", "rse %", "a, b", "converged"))
    fitted.save(tmp_path / "fit")
    loaded = lw.load(tmp_path / "fit")
    assert loaded.estimates(0.8).equals(fitted.estimates(0.8))
    assert loaded.likelihood == fitted.likelihood


def test_transport_goes_on_while_the_population_is_far_from_the_data():
    near, far = (
        fit(decay_of(), study(k * (0.1 * scores(60)).exp()), steps=None) for k in (1, 0.05)
    )
    assert len(near.losses) < len(far.losses)
    assert far.summary().loc["k", "median"] == pytest.approx(0.05, rel=0.03)


def test_a_refit_that_ends_early_is_where_an_exact_one_is(fitted, data, setting):
    def spreads():
        refits = lw.bootstrap(fitted, data, 5, seed=0, progress=False).refits
        return torch.tensor([x.summary().loc["b", "sd_log"] for x in refits])

    early = spreads()
    setting("refit_tolerance", 0.001)
    assert (early - spreads()).abs().max() < 0.15 * early.std()


def test_estimates_have_the_rows_of_a_bootstrap_and_agree_with_it(fitted, data):
    table = fitted.estimates()
    boot = lw.bootstrap(fitted, data, 20, seed=0, progress=False).summary()
    assert table.index.equals(boot.index) and list(table) == [*boot, "se"]
    assert table["estimate"].tolist() == pytest.approx(boot["estimate"].tolist())
    assert ((table["high"] - table["low"]) / (boot["high"] - boot["low"])).between(0.6, 1.5).all()


def test_a_correlation_that_is_left_out_is_not_claimed_to_be_known(model, data, own):
    values = data.values + (own["a"].roll(1) - own["a"])[:, None, None]
    result = fit(model, data.replace(values=values))
    row = result.estimates().loc["a, b", "correlation"]
    assert result.likelihood.shape == "Gaussian, independent" and row["estimate"] == 0
    assert row["se"] == pytest.approx(120**-0.5, rel=0.3)


@pytest.mark.parametrize("refine", [False, True])
def test_the_interval_of_a_normal_site_may_hold_zero(refine):
    def model(data):
        shift = pyro.sample("shift", dist.Normal(0.1, 0.001 + refine))
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.7))[..., None]
            lw.observe("y", dist.Normal(10 * torch.exp(-k * data.times) + shift, 0.1), data)

    data = study(0.5 * (0.3 * scores(30)).exp())
    result = fit(model, data, refine=refine)
    table = (
        result.estimates()
        if refine
        else lw.bootstrap(result, data, 3, steps=3, progress=False).summary()
    )
    row = table.loc["shift", "value"]
    assert row["high"] - row["estimate"] == pytest.approx(row["estimate"] - row["low"], rel=1e-6)


def noisy(mean, noise):
    return dist.Normal(mean + 0.01 * torch.randn_like(mean), noise)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (decay_of(family=lambda mean, _: dist.Delta(mean)), "without noise"),
        (decay_of(family=noisy), "random numbers"),
        (decay_of(family=lambda mean, s: dist.Uniform(mean - s, mean + s)), "edge that moves"),
        (
            decay_of(
                lambda: (
                    pyro.sample("k", dist.LogNormal(0.0, 1.0))
                    + 0 * pyro.param("w", torch.ones(299)).sum()
                )
            ),
            "limit is 256",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:No gradient")
def test_where_the_stage_does_not_apply_the_transport_fit_stands_and_says_why(model, reason):
    data = study(torch.rand(20))
    result = fit(model, data, steps=2)
    assert result.likelihood is None and reason in repr(result)
    with pytest.raises(ValueError, match=f"no standard errors, because.*{reason}"):
        result.estimates()
    with pytest.raises(ValueError, match=f"refine=True, but.*{reason}"):
        fit(model, data, refine=True)


def test_a_loss_of_ones_own_is_refined_only_on_request(model, data):
    assert fit(model, data, loss=lw.LocalW2Loss()).likelihood is None
    assert fit(model, data, loss=lw.LocalW2Loss(), refine=True).likelihood is not None


def test_a_flat_direction_is_named_and_costs_only_its_own_rows():
    def product():
        return pyro.sample("a", dist.LogNormal(0.0, 0.5)) * pyro.sample(
            "b", dist.LogNormal(0.0, 0.5)
        )

    with pytest.warns(UserWarning, match=r"singular.* a by [+-]0.7. and b by [+-]0.7"):
        result = fit(decay_of(product), study(0.5 * (0.3 * scores(40)).exp()))
    errors = result.estimates()["se"]
    assert errors[["a", "b"]].isna().all() and not result.converged
    assert errors["noise", "value"] == pytest.approx(0.1 / 400**0.5, rel=0.2)


def test_two_solutions_that_fit_equally_well_are_both_named():
    model = decay_of(lambda: pyro.sample("x", dist.Normal(0.3, 1.0)).square())
    with pytest.warns(UserWarning, match=r"fit equally well: x 0\.7.*; and x -0\.7"):
        result = fit(model, study((0.7 + 0.05 * scores(40)).square()))
    assert result.summary().loc["x", "median"] == pytest.approx(0.7, abs=0.01)


def test_an_oscillator_is_found_from_a_broad_prior():
    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-1.5, 1.0))
        with pyro.plate("cells", len(data)):
            f = pyro.sample("f", dist.LogNormal(-0.7, 1.0))[..., None]
            lw.observe(
                "x", dist.Normal(torch.cos(2 * math.pi * f * data.times), noise[..., None]), data
            )

    times, f = torch.linspace(0, 12, 121), (0.1 * scores(60)).exp()[:, None]
    values = torch.cos(2 * math.pi * f * times) + 0.1 * torch.randn(60, 121)
    row = fit(model, lw.Trajectories(times, values[..., None])).summary().loc["f"]
    assert (row["5%"], row["95%"]) == pytest.approx((0.85, 1.18), rel=0.03)


def test_a_subject_whose_likelihood_cannot_be_computed_is_named_and_kept():
    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.7)) * data.covariates["x"].sqrt()
            lw.observe("y", dist.Normal(10 * torch.exp(-k[..., None] * data.times), 0.1), data)

    x = torch.ones(12).index_fill(0, torch.tensor(7), -1)
    data = study(torch.rand(12)).replace(covariates={"x": x})
    with pytest.warns(UserWarning) as caught:
        result = fit(model, data)
    assert any("subject(s) 7 cannot be computed" in str(each.message) for each in caught)
    assert result.likelihood is None and result.subjects == 12


@pytest.mark.parametrize("prior", [0.05, 0.95])
def test_a_class_share_has_the_binomial_error_and_does_not_follow_its_prior(prior):
    def rate():
        factor = 1 + 3 * pyro.sample("fast", dist.Bernoulli(prior))
        return factor * pyro.sample("k", dist.LogNormal(-1.2, 0.3))

    k = 0.3 * (0.15 * scores(100)).exp() * (1 + 3 * (torch.arange(100) < 30))
    row = fit(decay_of(rate), study(k)).estimates().loc["fast=1", "share"]
    assert (row["estimate"], row["se"]) == pytest.approx((0.3, math.sqrt(0.21 / 100)), abs=0.012)


@pytest.mark.parametrize("guide", [lw.AutoSNN, lw.AutoGaussianPopulation])
def test_a_conditional_population_and_what_follows_from_it(guide):
    def rate():
        k = pyro.sample("k", dist.LogNormal(0.0, 0.7))
        pyro.deterministic("half_life", 0.693 / k)
        return k

    weight, group, model = torch.randn(90), torch.arange(90) % 3, decay_of(rate)
    data = study(0.5 * (0.3 * weight + 0.4 * (group == 2) + 0.1 * scores(90)).exp())
    data = data.replace(covariates={"weight": weight, "group": [*"abc"] * 30})
    result = fit(model, data, guide=guide(model, covariates=["weight", "group"]))
    draws = result.sample(4000, covariates={"weight": 1.0, "group": "c"})["k"].log()
    assert (draws.mean(), draws.std()) == pytest.approx((math.log(0.5) + 0.7, 0.1), abs=0.05)
    medians = result.summary()["median"]
    assert result.converged and medians["half_life"] * medians["k"] == pytest.approx(0.693, 1e-2)


def test_hyperparameters_describe_the_refined_population():
    def model(data):
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 1.0)), pyro.sample("tau", dist.HalfNormal(1.0))
        decay_of(lambda: pyro.sample("k", dist.LogNormal(mu, tau)))(data)

    result = fit(model, study(0.5 * (0.3 * scores(50)).exp()))
    medians = result.summary()["median"]
    assert (medians["mu"], medians["tau"]) == pytest.approx((math.log(0.5), 0.3), abs=0.02)
    assert result.converged and result.likelihood.shapes["parameters"].iloc[0] == 3


@pytest.mark.parametrize("rule", ["measured", "simulated"])
def test_a_stopping_rule_does_not_bias_the_population_or_the_noise(rule):
    own, times = 0.9 * (0.3 * scores(120)).exp(), torch.linspace(0.2, 2, 8)
    states = torch.exp(own[:, None] * times)
    values = states + 0.3 * torch.randn(120, 8)
    gone = (values > 6).cumsum(1).cumsum(1) > 1 if rule == "measured" else states > 6

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
        with pyro.plate("subjects", len(data)):
            x = torch.exp(pyro.sample("k", dist.LogNormal(-0.5, 0.5))[..., None] * data.times)
            until = (lambda y: y > 6) if rule == "measured" else x > 6
            lw.observe("x", dist.Normal(x, noise[..., None]), data, until=until)

    data = lw.Trajectories(times, values.masked_fill(gone, math.nan)[..., None])
    found = fit(model, data).summary()
    found = found.loc["k", "median"], found.loc["k", "sd_log"], found.loc["noise", "median"]
    assert found == pytest.approx((0.9, 0.3, 0.3), rel=0.07)


def test_minibatches_and_separate_networks_reach_the_same_maximum(model, data, fitted):
    assert fit(model, data, batch_size=40).likelihood.value == pytest.approx(
        fitted.likelihood.value, abs=0.1
    )
    guide = pyro.infer.autoguide.AutoGuideList(model)
    for names in ["a"], ["b", "noise"]:
        guide.append(lw.AutoSNN(pyro.poutine.block(model, expose=names)))
    independent = fitted.likelihood.shapes["log_likelihood"].iloc[0]
    assert fit(model, data, guide=guide).likelihood.value == pytest.approx(independent, abs=0.1)


def test_ctrl_c_in_the_likelihood_stage_gives_the_transport_fit(model, data, monkeypatch):
    def interrupt(self, exactly):
        raise KeyboardInterrupt

    monkeypatch.setattr(Refinement, "finish", interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        result = fit(model, data)
    assert result.converged is False and result.likelihood is None
    assert result.sample(1)["noise"] == fit(model, data, refine=False).sample(1)["noise"]


@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from([1e-3, 60.0, 3600.0]), st.sampled_from([1e-6, 1e3]))
def test_the_order_of_subjects_and_the_units_do_not_matter(seed, hour, unit):
    def estimates(data, hour, unit):
        def model(data):
            noise = pyro.sample("noise", dist.LogNormal(math.log(unit), 1.0))
            with pyro.plate("subjects", len(data)):
                k = pyro.sample("k", dist.LogNormal(-math.log(hour), 0.7))[..., None]
                level = 10 * unit * torch.exp(-k * data.times)
                lw.observe("y", dist.Normal(level, noise[..., None]), data)

        data = data.replace(times=data.times * hour, values=data.values * unit)
        found = fit(model, data, guide=lw.AutoGaussianPopulation(model)).summary()
        return (
            found.loc["k", "median"] * hour,
            found.loc["k", "sd_log"],
            found.loc["noise", "median"] / unit,
        )

    torch.manual_seed(seed)
    data = study(0.5 * (0.3 * torch.randn(25)).exp(), 0.3)
    assert estimates(data[torch.randperm(25)], hour, unit) == pytest.approx(
        estimates(data, 1, 1), rel=0.02
    )


def test_a_guide_from_plain_svi_and_a_posterior_become_fits(model, data, fitted):
    def with_param(data):
        pyro.param("unused", torch.tensor(1.0))
        model(data)

    guide = lw.AutoSNN(with_param)
    svi = pyro.infer.SVI(with_param, guide, pyro.optim.Adam({"lr": 0.05}), lw.LocalW2Loss())
    with pytest.warns(UserWarning, match="No gradient"):
        for _ in range(30):
            svi.step(data)
        pyro.get_param_store()["unused"] = torch.tensor(3.0)
        result = lw.as_fit(guide, data)
        assert lw.simulate(guide, data, 7).values.shape == (7, 5, 1)
    assert result.params["unused"] == 3
    assert result.summary().loc["a", "median"] == pytest.approx(
        float(guide.median()["a"]), abs=1e-3
    )
    for population in ("pooled", "hierarchical"):
        posterior = lw.baselines.fit_bayesian(model, data, population=population, steps=60, seed=0)
        draws, theirs = (
            x.sample(9000, seed=0)["b"] for x in (lw.as_fit(posterior, data), posterior)
        )
        assert lw.scaled_error(theirs, draws) < 0.01
    assert lw.individuals(posterior, data[:3]).draws["a"].shape == (
        256,
        3,
    )


@pytest.mark.parametrize("name", ["phenobarbital", "theophylline, combined noise"])
def test_real_studies_agree_with_nonmem(shared_data, name):
    studies = pytest.importorskip("benchmarks.studies")
    study = studies.STUDIES[name]
    guide = lw.AutoGaussianPopulation(study.model, correlated=study.correlated)
    found = studies.estimates(fit(study.model, study.read(), guide=guide))
    # NONMEM publishes no error for the additive noise, which these data fix to 60%.
    reference = study.reference | {"se additive": 0.1}
    assert [x for x in study.reference if not studies.agrees(x, found, reference)] == []
    assert found["OFV"] == pytest.approx(study.ofv, abs=0.5)


@pytest.mark.parametrize("kind", ["codes", "tail"])
def test_many_wild_values_fall_in_the_broad_component(kind):
    data = study(0.5 * (0.3 * scores(150)).exp())
    values = data.values.clone()
    values[:20, 2, 0] += -99 if kind == "codes" else torch.logspace(-0.3, 0.5, 20)
    with pytest.warns(UserWarning, match="broad component.*StudentT"):
        found = fit(decay_of(), data.replace(values=values))
    assert found.estimates().loc[("noise", "value"), "estimate"] == pytest.approx(0.1, rel=0.1)
    assert found.estimates().loc[("k", "median"), "estimate"] == pytest.approx(0.5, rel=0.03)
