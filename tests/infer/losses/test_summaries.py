import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

TIMES = [0.5, 1, 2, 4, 8]
DESIGN = lw.Trajectories(TIMES, subjects=500)


def model(data):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(-1.0, 0.7))
        return lw.observe("y", dist.Normal(10 * torch.exp(-k[..., None] * data.times), 0.1), data)


def test_two_classes_from_five_percentiles(quick):
    def truth(count):
        return torch.where(torch.rand(count) < 0.4, 0.2, 0.6) * (0.15 * torch.randn(count)).exp()

    values = pyro.condition(model, {"k": truth(500)})(DESIGN).numpy()
    tables = {p: np.quantile(values, p, 0) for p in (0.05, 0.25, 0.5, 0.75, 0.95)}
    fit = quick(model, lw.Summaries(DESIGN, tables), steps=300)
    assert lw.scaled_error(truth(5000), fit.sample(5000, seed=0)["k"]) < 0.06
    assert fit.subjects == 500 and "summaries have no likelihood" in repr(fit)


def test_arms_and_individuals_weigh_by_their_subjects(quick):
    def levels(data):
        with pyro.plate("subjects", len(data)):
            lw.observe("y", dist.Delta(pyro.sample("x", dist.Normal(0.0, 1.0))[..., None]), data)

    def arm(subjects, mean):
        return lw.Summaries(lw.Trajectories([0.0], subjects=subjects), mean=[mean], sd=[0.5])

    seen = lw.Trajectories([0.0], 0.55 + 0.5 * torch.randn(4, 1, 1))
    guide = lw.AutoGaussianPopulation(levels)
    fit = quick(levels, [arm(300, 0.5), arm(100, 0.7), seen], guide=guide, steps=100)
    row = fit.estimates().loc["x", "median"]
    assert row["estimate"] == pytest.approx(0.55, abs=0.025) and fit.subjects == 404
    assert row["se"] == pytest.approx(0.5 / 404**0.5, rel=0.3)


def test_plain_svi_takes_them_and_a_gap_is_left_out():
    summaries = lw.Summaries(DESIGN, mean=[8, np.nan, 4, 2, 0.5])
    svi = pyro.infer.SVI(model, lw.AutoSNN(model), pyro.optim.Adam({"lr": 0.05}), lw.LocalW2Loss())
    losses = [svi.step(summaries) for _ in range(25)]
    assert np.mean(losses[-5:]) < losses[0] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give quantiles=, mean= or sd="),
        ({"quantiles": {5: TIMES}}, "as 0.05 does"),
        ({"quantiles": {0.1: TIMES, 0.9: [1, 1, 1, 9, 9]}}, "At time 2 the quantile 0.1 is above"),
        ({"mean": [1, 2]}, r"must be \(5, 1\)"),
        ({"sd": [1, 1, -1, 1, 1]}, "cannot be negative"),
    ],
)
def test_tables_that_cannot_be_right(options, message):
    with pytest.raises(ValueError, match=message):
        lw.Summaries(DESIGN, **options)
