"""The standard errors and flat directions of fits that end in transport."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.infer.moments.flat import Information, Unknown, flat_directions


def level_model(data):
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    with pyro.plate("subjects", len(data)):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))[..., None]
        lw.observe("y", dist.Delta(x + noise * torch.randn(*x.shape[:-1], 4)), data)


@pytest.fixture(scope="module")
def levels():
    random = torch.Generator().manual_seed(0)
    x, noise = (torch.randn(200, size, 1, generator=random) for size in (1, 4))
    return lw.Trajectories(range(4), 1 + 0.5 * x + 0.3 * noise)


def test_errors_are_those_of_the_analysis_of_variance(levels, quick, tmp_path):
    fit = quick(level_model, levels, guide=lw.AutoGaussianPopulation(level_model), steps=150)
    assert not fit.estimated and pickle.loads(pickle.dumps(fit.errors)) is None
    total = 0.5**2 + 0.3**2 / 4
    expected = [0.3 / (2 * 200 * 3) ** 0.5, (total / 200) ** 0.5, total / 0.5 / (2 * 200) ** 0.5]
    assert fit.estimates()["se"].tolist() == pytest.approx(expected, rel=0.3)
    covariance = fit.covariance().to_numpy()
    assert covariance.diagonal() ** 0.5 == pytest.approx(fit.estimates()["se"].to_numpy())
    assert abs(covariance[0, 1]) < 0.4 * expected[0] * expected[1]
    fit.save(tmp_path / "levels.fit")
    assert lw.load(tmp_path / "levels.fit").estimates().equals(fit.estimates())


def test_values_known_only_to_an_interval_have_the_errors_of_rounded_ones(quick):
    def model(data):
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Normal(1.5, 1.0))[..., None]
            lw.observe("y", dist.Normal(x + 0 * data.times, 0.5), data)

    tops = (2 + 0.5 * torch.randn(200, 1, 1) + 0.5 * torch.randn(200, 3, 1)).ceil()
    data = lw.Trajectories(range(3), tops, lower=tops, limit=tops - 1)
    variance = 0.5**2 + (0.5**2 + 1 / 12) / 3  # with Sheppard's correction
    error = quick(model, data, steps=150).estimates().loc[("x", "median"), "se"]
    assert 0.7 < error / (variance / 200) ** 0.5 < 2


def test_a_site_beside_a_class_is_not_flat_and_the_shares_covary(quick):
    def model(data):
        with pyro.plate("subjects", len(data)):
            x, z = pyro.sample("x", dist.Normal(0.0, 0.5)), pyro.sample("z", dist.Bernoulli(0.5))
            return lw.observe("y", dist.Delta((x + 5 * z)[..., None]), data)

    design = lw.Trajectories([0.0], subjects=100)
    data = design.replace(values=model(design))
    fit = quick(model, data, steps=30)
    assert not lw.identifiability(fit, data).groups
    shares = fit.covariance().xs("share", level=1).xs("share", level=1, axis=1).to_numpy()
    assert shares[0, 1] == pytest.approx(-shares[0, 0], rel=0.05)


def test_a_fit_that_stopped_early_has_intervals_that_still_cover(levels, quick):
    row = quick(level_model, levels, steps=12).estimates().loc["x", "median"]
    assert row["estimate"] < 0.88 and row["high"] > 1


def test_a_flat_site_is_named_and_stays_near_its_start(setting):
    def model(data):
        with pyro.plate("subjects", len(data)):
            k, far = (pyro.sample(x, dist.LogNormal(0.0, 0.7))[..., None] for x in ("k", "far"))
            return lw.observe("y", dist.Delta(torch.exp(-(k + 1e-3 * far) * data.times)), data)

    setting("anneal", (100, 100))
    setting("longest_hold", 200)
    design = lw.Trajectories([0.5, 1, 2], subjects=60)
    data = design.replace(values=pyro.condition(model, {"k": 0.4 + 0.2 * torch.rand(60)})(design))
    with pytest.warns(UserWarning, match="do not pin down far, so") as said:
        fit = lw.fit(model, data, seed=0, progress=False)
    medians = fit.estimates()["estimate"].xs("median", level=1)
    assert medians.tolist() == pytest.approx([0.5, 1.0], rel=0.3)
    assert not any("down k" in str(x.message) for x in said)
    assert lw.identifiability(fit, data).groups == [("far",)]


def test_the_conductances_of_a_rod_with_one_exact_sensor_are_right_or_named(setting):
    def rhs(t, u, *k):
        flux = torch.stack(k) * (u - torch.cat([torch.zeros(1), u[:-1]]))
        return torch.cat([flux[1:], torch.zeros(1)]) - flux

    def model(data):
        with pyro.plate("rods", len(data)):
            k = pyro.sample("k", dist.LogNormal(torch.zeros(5), 0.7).to_event(1))
            u = lw.solve_ode(rhs, data.initial, data.times, args=k.unbind(-1))
            return lw.observe("u", dist.Delta(u[..., :1]), data)

    setting("anneal", (100, 100))
    setting("longest_hold", 120)
    initial = torch.tensor([1.0, -1, 1, -1, 1]) + 0.05 * torch.randn(60, 5)
    design = lw.Trajectories(torch.linspace(0.1, 2, 10), initial=initial, start=0.0)
    truth = {"k": 0.5 * (0.3 * torch.randn(60, 5)).exp()}
    data = design.replace(values=pyro.condition(model, truth)(design))
    with pytest.warns(UserWarning, match="do not pin down"):
        fit = lw.fit(model, data, seed=0, progress=False)
    for label, median in fit.summary()["median"].items():
        assert median == pytest.approx(0.5, rel=0.25) or label in str(fit.notices)
        assert 0.25 < median < 3  # unheld, the far ones drift past 10


@pytest.mark.parametrize(("coupling", "named"), [(0.0, False), (0.5, False), (4.0, True)])
def test_a_site_that_leans_on_a_flat_one_is_named(coupling, named):
    effects = torch.tensor([[10.0, coupling / 10], [0.0, 0.1]]).double() * 10
    matrix = effects.T @ effects
    found = flat_directions(Information(matrix, [Unknown(x, False, 1.0) for x in "ab"], 0))
    assert (
        found.groups[0][-1] == "b"
        and ("a" in found.sites or "of a lean" in str(found.notices)) == named
    )
