"""The goodness-of-fit test and the visual predictive check."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw


def test_p_values_are_uniform_on_new_studies(lines):
    def p_value(seed):
        values = lw.simulate(lines.fit, lines.data[:12], seed=100 + seed).values
        return lw.goodness_of_fit(
            lines.fit, lines.data.replace(values=values, ids=None), 3, seed=seed
        ).p_value

    counts = np.bincount([round(4 * p_value(seed)) - 1 for seed in range(24)], minlength=4)
    assert stats.chisquare(counts).pvalue > 0.01


def test_a_bend_is_rejected_and_a_line_is_not(lines):
    assert lw.goodness_of_fit(lines.fit, lines.data, 19, seed=0).p_value > 0.05
    assert lw.goodness_of_fit(lines.fit, lines.study(0, bend=0.15), 19, seed=0).p_value == 0.05


def test_refits_give_the_null_the_advantage_that_the_data_had(lines):
    data = lines.data[:10]
    plain = lw.goodness_of_fit(lines.fit, data, 30, seed=0)
    fair = lw.goodness_of_fit(lines.fit, data, 6, refit=True, steps=40, seed=0, progress=False)
    assert fair.loss == plain.loss and fair.null.mean() < 0.95 * plain.null.mean()


def test_bands_surround_the_true_percentiles(lines, at_prior):
    fit, z = at_prior(lines.model, lines.data), torch.randn(400, 8)
    values = 1.5 + z[:, :1] + (0.7 + 0.6 * z[:, 1:2]) * lines.data.times + 0.165 * z[:, 2:]
    check = lw.predictive_check(fit, lw.Trajectories(lines.data.times, values[..., None]), seed=0)
    sd = np.sqrt(1 + 0.36 * check.table.time**2 + 0.165**2)
    truth = 1.5 + 0.7 * check.table.time + sd * stats.norm.ppf(check.table.percentile / 100)
    assert len(check.table) == 18 and (abs(check.table["median"] - truth) < 0.1 * sd).all()
    assert (abs(check.table.observed - truth) < 0.3 * sd).all()
    middle = check.table.percentile == 50
    width = (check.table.high - check.table.low) / (2 * 1.645 * 1.253 * sd / 20)
    assert width[middle].mean() == pytest.approx(1, abs=0.2)
    assert check.coverage == pytest.approx(0.9, abs=0.06)
    assert lw.predictive_check(lines.fit, lines.study(1, bend=1.0), seed=0).coverage < 0.7


@pytest.mark.parametrize("additive", [False, True])
def test_prediction_correction_takes_out_the_dose(at_prior, additive):
    def model(data):
        with pyro.plate("subjects", len(data)):
            x, dose = pyro.sample("x", dist.Normal(1.0, 0.05)), data.covariates["dose"]
            mean = (x + dose - 5 if additive else x * dose)[..., None] * torch.ones(2)
            return lw.observe("y", dist.Normal(mean, 0.001), data)

    design = lw.Trajectories([1.0, 2.0], covariates={"dose": torch.tensor([1.0, 10, 10] * 30)})
    data = design.replace(values=model(design))
    points = lw.predictive_check(at_prior(model, data), data, corrected=True, seed=0).points
    assert points.value.mean() == pytest.approx(6 if additive else 10, rel=0.02)
    assert points.value.std() == pytest.approx(0.05 if additive else 0.5, rel=0.25)


def test_simulations_drop_out_as_the_data_did(at_prior):
    def model(data):
        with pyro.plate("subjects", len(data)):
            mean = pyro.sample("rate", dist.Normal(1.0, 0.3))[..., None] * data.times
            return lw.observe("y", dist.Normal(mean, 0.01), data, until=lambda y: y > 2)

    design = lw.Trajectories([1.0, 2.0, 3.0], subjects=200)
    values = model(design)
    values[:, 2][values[:, 1] > 2] = torch.nan
    data = design.replace(values=values)
    fit = at_prior(model, data)
    check = lw.predictive_check(fit, data, seed=0)
    last = check.table.query("time == 3 and percentile == 50").iloc[0]
    assert last["median"] == pytest.approx(3 * (1 - 0.3 * 0.674), abs=0.08)
    assert len(check.points) == data.mask.sum()
    test = lw.goodness_of_fit(fit, data, 9, seed=0)
    assert abs(test.loss - test.null.mean()) < 4 * test.null.std()


def test_every_feature_at_once(clinic):
    check = lw.predictive_check(clinic.fit, clinic.data, seed=0)
    drug = check.table[check.table.channel == "drug"]
    assert drug.low.min() == 1 and len(check.points) == clinic.data.mask.sum()
    assert 0.8 < check.coverage < 0.98
    for options in ({"n": 9}, {"n": 4, "refit": True, "steps": 2, "progress": False}):
        test = lw.goodness_of_fit(clinic.fit, clinic.data, seed=0, **options)
        assert 0.5 < test.loss / test.null.mean() < 2
    swapped = clinic.data.replace(values=clinic.data.values.flip(-1))
    assert lw.goodness_of_fit(clinic.fit, swapped, 9, seed=0).p_value == 0.1


@pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
def test_a_draw_that_underflows_to_zero_is_no_fault_of_the_noise_model():
    def model(data):
        with pyro.plate("subjects", len(data)):
            level = torch.exp(-pyro.sample("k", dist.LogNormal(3.0, 1.5))[..., None] * data.times)
            lw.observe("level", dist.Normal(level, 0.1 * level), data)

    data = lw.Trajectories([1.0], torch.rand(60, 1, 1))
    fit = lw.fit(model, data, steps=1, seed=0, progress=False, refine=False)
    assert (fit.sample(1000)["k"] > 110).any()
    assert lw.goodness_of_fit(fit, data, 9, seed=0).p_value == 0.1
