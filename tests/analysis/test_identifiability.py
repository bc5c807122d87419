import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.problems import lotka_volterra


def positive(name, sd=0.5):
    return pyro.sample(name, dist.LogNormal(0.0, sd))[..., None]


def decays(at_prior, rate, shared=lambda: 1.0, times=(0.2, 0.5, 1.0, 2.0), keep=()):
    def model(data):
        noise, outer = 0.02 * positive("noise"), shared()
        with pyro.plate("subjects", len(data)):
            mean = positive("start") * torch.exp(-rate(outer) * data.times)
            return lw.observe("y", dist.Normal(mean, noise), data)

    design = lw.Trajectories(times, subjects=60)
    data = design.replace(values=model(design).detach())
    guide = lw.AutoSNN(model, keep_prior=keep)
    return lw.identifiability(at_prior(model, data, guide=guide), data)


def test_a_product_is_flagged_with_both_names(at_prior):
    found = decays(at_prior, lambda _: positive("a", 1.0) * positive("b", 0.2))
    assert found.groups == [("a", "b")] and found.spreads == ["a", "b"]
    assert "log a by +1 and log b by -1 " in found.notices[0]


@pytest.mark.parametrize("param", [False, True])
def test_a_shared_factor_trades_with_a_centre_but_not_a_spread(at_prior, param):
    def gain():
        constraint = dist.constraints.positive
        return pyro.param("gain", torch.ones(()), constraint) if param else positive("gain")

    found = decays(at_prior, lambda gain: gain * positive("k"), gain)
    assert found.groups == [("k", "gain")] and not found.spreads


def test_a_site_that_hardly_matters(at_prior):
    found = decays(at_prior, lambda _: positive("k") + 1e-4 * positive("idle"))
    assert found.groups == [("idle",)] and found.spreads == ["idle"]


def test_one_sample_cannot_separate_two_sites(at_prior):
    found = decays(at_prior, lambda _: positive("k"), times=[1.0])
    assert ("start", "k") in found.groups and found.spreads == ["start", "k"]


@pytest.mark.parametrize("keep", [[], ["k"]])
def test_a_hierarchy_is_not_flagged(at_prior, keep):
    def rate(mu):
        return pyro.sample("k", dist.LogNormal(mu, 0.4))[..., None]

    found = decays(at_prior, rate, lambda: pyro.sample("mu", dist.Normal(0.0, 1.0)), keep=keep)
    assert not found.notices and ("mu" in found.table.index) == bool(keep)


def test_the_table_holds_the_textbook_standard_errors(lines):
    table = lw.identifiability(lines.fit, lines.data).table
    spread = float(lines.data.values[:, 0].std())
    expected = [spread / 80**0.5 / 1.0, 0.3 / 80**0.5 / 0.6, (2 * 80 * 4) ** -0.5 / 0.7]
    assert table.centre[["intercept", "slope", "noise"]].tolist() == pytest.approx(
        expected, rel=0.25
    )


def test_lotka_volterra_is_not_flagged(at_prior):
    problem = lotka_volterra()
    data, _ = problem.generate(0, 30)
    assert not lw.identifiability(at_prior(problem.model, data), data).notices


def test_every_feature_at_once(clinic):
    found = lw.identifiability(clinic.fit, clinic.data)
    assert not found.notices and list(found.table.index) == ["$k_{$", "gain"]
