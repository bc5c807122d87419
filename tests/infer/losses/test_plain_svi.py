"""The README's loop, on models as Pyro's users write them."""

import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw


def plain_svi(model, *args, steps=300, **kwargs):
    guide, loss = lw.AutoSNN(model), lw.LocalW2Loss()
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            svi.step(*args, **kwargs)
    return guide, loss, " ".join(str(x.message) for x in caught)


@pytest.mark.parametrize("passed", ["as an argument", "in a closure", "in a table"])
def test_the_slope_of_a_tensor_covariate(passed):
    torch.manual_seed(1)  # without the design, this slope runs off to -6
    u = torch.randn(80)
    y = (1.5 + 0.7 * u + 0.2 * torch.randn(80))[:, None] + 0.5 * torch.randn(80, 5)

    def model(u, y):
        g0, g1 = (pyro.sample(name, dist.Normal(0.0, 5.0)) for name in ("g0", "g1"))
        tau, noise = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("tau", "noise"))
        with pyro.plate("counties", len(y)):
            a = pyro.sample("a", dist.Normal(g0 + g1 * u, tau), infer={"keep_prior": True})
            pyro.sample(
                "y", dist.Normal(a[..., None].expand(*a.shape, 5), noise).to_event(1), obs=y
            )

    call = (model, u, y) if passed == "as an argument" else (lambda: model(u, y),)
    if passed == "in a table":
        table = pd.DataFrame({"u": u, "y": y.tolist()})
        call = (lambda: model(*(torch.tensor(table[name].tolist()) for name in "uy")),)
    slope = float(plain_svi(*call, steps=200)[0].median()["g1"])
    assert slope == pytest.approx(np.polyfit(u, y.mean(1), 1)[0], abs=0.12)


def test_the_design_is_what_changes_simulations_and_not_observations():
    def model(table, unused, *, dose):
        slope = pyro.param("slope", torch.zeros(()))
        with pyro.plate("subjects", len(table)):
            mean = pyro.sample("a", dist.Normal(0.0, 1.0)) + slope * table[:, 0]
            pyro.sample("y", dist.Normal(mean + torch.tensor(dose), 1.0), obs=table[:, 1].log())

    loss = plain_svi(model, torch.rand(20, 2), torch.rand(20), dose=np.arange(20.0), steps=1)[1]
    assert loss._state.places == [(0, 0), ("dose", None)]


def test_a_design_in_a_dict_is_left_intact_and_follows_the_next_dict():
    def model(table):
        with pyro.plate("subjects", len(table["y"])):
            mean = pyro.sample("a", dist.Normal(0.0, 1.0)) + table["u"]
            pyro.sample("y", dist.Normal(mean, 1.0), obs=table["y"].log())

    guide, loss = lw.AutoSNN(model), lw.LocalW2Loss()
    for count in (20, 30):
        table = {"unused": torch.rand(count), "u": torch.arange(count), "y": torch.rand(count)}
        loss.loss_and_grads(model, guide, table)
        assert [x.key is table["u"] for x in loss._state.places] == [True]
        assert table["u"].tolist() == [*range(count)]


def test_a_constant_noise_is_the_likelihoods_where_the_real_one_grows():
    def curve(a, mid, scale):
        return a[..., None] / (1 + torch.exp((mid[..., None] - times) / scale[..., None]))

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("plots", len(data)):
            centres = [("a", 2.7), ("mid", 3.9), ("scale", 2.3)]
            sites = (pyro.sample(name, dist.LogNormal(x, 0.5)) for name, x in centres)
            lw.observe("y", dist.Normal(curve(*sites), noise[..., None]), data)

    times = torch.linspace(14, 84, 9)
    level = curve(
        *(m * (s * torch.randn(48)).exp() for m, s in [(19, 0.3), (55, 0.08), (8.5, 0.15)])
    )
    error = 0.13 * level * torch.randn(48, 9)
    rms = float(error.square().mean().sqrt())
    guide, _, said = plain_svi(model, lw.Trajectories(times, (level + error)[..., None]), steps=250)
    assert float(guide.median()["noise"]) == pytest.approx(rms, rel=0.3)
    assert "The noise in the data does not vary" in said


def markers(data):
    noise = pyro.sample("noise", dist.LogNormal(-1.5, 1.0))[..., None, None]
    with pyro.plate("cells", len(data)):
        size = pyro.sample("size", dist.LogNormal(0.0, 0.5))[..., None, None]
        return lw.observe("y", dist.Normal(size * torch.arange(1.0, 5), noise), data)


def snapshots(missing):
    sizes = (0.4 * torch.randn(200, 1, 1)).exp()
    values = sizes * torch.arange(1, 5) + 0.1 * torch.randn(200, 1, 4)
    return lw.Trajectories([0.0], values.masked_fill(torch.rand(200, 1, 4) < missing, torch.nan))


def test_missing_markers_do_not_pass_for_noise():
    guide = plain_svi(markers, snapshots(missing=0.1), steps=200)[0]
    assert float(guide.median()["noise"]) == pytest.approx(0.1, rel=0.4)


def test_a_heavy_prior_holds_the_noise():
    guide, data = lw.AutoSNN(markers), snapshots(missing=0)
    svi = pyro.infer.SVI(
        markers, guide, pyro.optim.Adam({"lr": 0.02}), lw.LocalW2Loss(prior_weight=1e4)
    )
    for _ in range(60):
        svi.step(data)
    assert float(guide.median()["noise"]) == pytest.approx(np.exp(-1.5), rel=0.15)


def test_counts_of_zero_do_not_make_a_rate_seem_unidentified():
    def model(times, counts):
        g = pyro.sample("g", dist.LogNormal(0.0, 1.0))
        with pyro.plate("cells", len(counts)):
            k = pyro.sample("k", dist.LogNormal(0.0, 1.0))
            pyro.sample("x", dist.Poisson(k / g * (1 - torch.exp(-g * times))), obs=counts)

    times = torch.tensor([0.5, 1, 2, 4, 8.0]).repeat(2)
    for _ in range(5):
        assert "not identified" not in plain_svi(model, times, torch.ones(10), steps=1)[2]
