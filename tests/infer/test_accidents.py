"""Mistakes in data, Pyro's idioms and ordinary mishaps: the right answer, or a plain word."""

import math
from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroParam

import pyro_localw2 as lw

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
TIMES = torch.linspace(0, 4, 9)
POSITIVE = dist.constraints.positive


def rates(count=60, sd=0.2):
    """Shuffled quantiles, so that the sample has a median of 0.5 and this SD."""
    return 0.5 * (sd * torch.special.ndtri((torch.randperm(count)[:, None] + 0.5) / count)).exp()


def decay(k, t):
    return 10 * torch.exp(-k * t)


def log_normal(mean, noise):
    return dist.LogNormal(mean.log(), noise)


def study(curve=decay, k=None, times=TIMES, errors=dist.Normal):
    mean = curve(rates() if k is None else k, times)
    return lw.Trajectories(times, errors(mean, 0.1).sample()[..., None])


def model_of(curve=decay, errors=dist.Normal, prior=None):
    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", prior or dist.LogNormal(-0.3, 0.5))
            lw.observe("y", errors(curve(k[..., None], data.times), noise[..., None]), data)

    return model


def fit(model, *args, **options):
    return lw.fit(model, *args, **{"steps": 10, "seed": 0, "progress": False} | options)


def recovered(result, sd=0.2):
    row = result.summary().loc["k"]
    return abs(row["median"] / 0.5 - 1) < 0.06 and abs(row["sd_log"] - sd) < 0.045


@pytest.mark.parametrize("refine", [False, True])
def test_one_subject_in_another_unit_is_named_and_moves_nothing(refine):
    data = study(k=rates(12))
    data = data.replace(
        values=data.values * torch.where(torch.arange(12) == 4, 10, 1)[:, None, None]
    )
    with pytest.warns(UserWarning, match=r"Subject\(s\) 4 are far from all the others"):
        result = fit(model_of(), data, refine=refine, steps=10 if refine else 200)
    assert recovered(result) and result.summary().loc["noise", "median"] < 0.15


def test_codes_for_missing_values_are_each_named_and_move_nothing():
    data = study(k=rates(12))
    values = data.values.clone()
    values[[1, 5, 9], [2, 6, 4]] = -99
    with pytest.warns(UserWarning, match=r"-99, is far.* 2 other value\(s\): -99 of subject"):
        result = fit(model_of(), data.replace(values=values))
    assert recovered(result) and result.summary().loc["noise", "median"] < 0.13


def test_a_bound_that_cuts_the_population_is_named():
    with pytest.warns(UserWarning, match=r"piles up at a bound.* of k at 0\.5"):
        fit(model_of(prior=dist.Uniform(0.0, 0.5)), study())
    assert fit(model_of(prior=dist.Uniform(0.0, 1.5)), study()).notices == []


def test_doses_that_were_adapted_are_named_and_the_spread_is_kept():
    def level(rate, k, t):
        return rate.float() / k * (1 - torch.exp(-k * t))

    def model(data):
        model_of(partial(level, data.doses.rate), log_normal)(data)

    k = rates(sd=0.4)
    rate = 10 * k * (0.1 * torch.randn_like(k)).exp()
    data = study(partial(level, rate), k, torch.tensor([4.0, 8, 12, 16]), log_normal)
    with pytest.warns(UserWarning, match="Doses may have been adapted"):
        assert recovered(fit(model, data.replace(doses=lw.Doses(0, 16 * rate, rate=rate))), 0.4)


@pytest.mark.parametrize(
    "curve",
    [
        lambda k, t: 10 * torch.exp(-torch.sqrt(k * t)),
        lambda k, t: torch.where(t > 0, (10 - decay(k, t)) / (k * t), 10.0),
    ],
    ids=["sqrt", "where"],
)
def test_a_gradient_that_is_not_a_number_is_named_and_the_likelihood_needs_none(curve):
    data = study(curve)
    with pytest.warns(UserWarning, match="gradient of many draws was not finite"):
        assert "No gradient reaches" not in str(fit(model_of(curve), data, refine=False).notices)
    assert recovered(fit(model_of(curve), data))


def test_zeros_under_log_normal_noise_are_named():
    def oral(k, t):
        return decay(k, t) - decay(5.0, t)

    with pytest.warns(UserWarning, match="60 such value"):
        assert recovered(fit(model_of(oral, log_normal), study(oral, errors=log_normal)))


@pytest.mark.parametrize(
    "errors",
    [
        lambda: (dist.Normal, pyro.param("noise", torch.tensor(0.5), constraint=POSITIVE)),
        lambda: (dist.Normal, pyro.sample("noise", dist.Normal(-0.7, 1.0)).exp()),
        lambda: (partial(dist.StudentT, 30.0), pyro.sample("noise", dist.LogNormal(-0.7, 1.0))),
    ],
    ids=["param", "exp", "StudentT"],
)
def test_misfit_goes_into_the_noise_however_that_is_spelled(errors):
    seen = []

    def model(data):
        family, noise = errors()
        seen.append(float(noise.detach().flatten()[0]))
        with pyro.plate("subjects", len(data)):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))[..., None] + 0 * data.times
            lw.observe("y", family(level, noise[..., None]), data)

    values = torch.randn(40, 1) + 0.3 * torch.randn(40, 9) + 0.5 * (TIMES - 2)
    data = lw.Trajectories(TIMES, values[..., None])
    lw.simulate(fit(model, data), data)
    assert seen[-1] == pytest.approx(float(values.var(1).mean().sqrt()), rel=0.04)


def test_limits_that_differ_between_subjects():
    values = study(k=rates(300, 0.4), times=torch.tensor([2.0, 4.0]), errors=log_normal).values
    values, limits = values.flatten(), torch.tensor([0.01, 0.01, 3.0, 3.0]).repeat(150)
    table = pd.DataFrame({"ID": torch.arange(600) // 2, "TIME": [2, 4] * 300})
    table = table.assign(DV=values.maximum(limits), CENS=(values < limits).int())
    assert recovered(fit(model_of(errors=log_normal), lw.read_table(table)), 0.4)


def test_condition_holds_a_shared_site():
    result = fit(pyro.condition(model_of(), {"noise": torch.tensor(0.1)}), study())
    assert recovered(result) and "noise" not in result.summary().index


def test_reparam_reports_the_site_that_it_replaces():
    model = model_of(lambda k, t: decay(k.exp(), t), prior=dist.Normal(0.0, 0.5))
    result = fit(poutine.reparam(model, {"k": LocScaleReparam(0.0)}), study())
    assert result.summary().loc["k", "median"] == pytest.approx(math.log(0.5), abs=0.03)


def test_weights_of_subjects_are_said_to_be_ignored():
    def model(data):
        with pyro.plate("subjects", len(data)), poutine.scale(scale=1 + torch.rand(len(data))):
            k = pyro.sample("k", dist.LogNormal(-0.5, 0.5))
            lw.observe("y", dist.Normal(decay(k[..., None], data.times), 0.1), data)

    with pytest.warns(UserWarning, match="poutine.scale"):
        fit(model, study(), refine=False)


def test_params_are_kept_when_they_are_local_or_have_a_dot_in_their_name():
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.amount = PyroParam(torch.tensor(8.0), constraint=POSITIVE)

        def forward(self, data):
            model_of(lambda k, t: self.amount * torch.exp(-k * t))(data)

    with pyro.settings.context(module_local_params=True):
        assert fit(Model(), study()).params["amount"] == pytest.approx(10, rel=0.02)
    dotted = model_of(lambda k, t: pyro.param("pk.amount", torch.tensor(9.0)) * torch.exp(-k * t))
    assert fit(dotted, study()).summary().loc["pk.amount", "median"] == pytest.approx(10, rel=0.02)


def test_inference_mode_and_a_missing_folder_are_refused_before_any_work(tmp_path):
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference_mode"):
        fit(None, None)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        fit(None, None, checkpoint=tmp_path / "nowhere" / "file")


def test_a_checkpoint_of_another_equation_or_call_or_with_damage_is_refused(tmp_path):
    data, options = study(), {"steps": 50, "checkpoint": tmp_path / "file", "refine": False}
    fit(model_of(), data, **options)
    others = [
        (model_of(lambda k, t: decay(k / 2, t)), {}),
        (model_of(prior=dist.LogNormal(0, 1)), {}),
    ]
    others += [(model_of(), x) for x in ({"steps": 60}, {"learning_rate": 0.1}, {"seed": 1})]
    for model, changes in [*others, (model_of(), {"loss": lw.LocalW2Loss(prior_weight=1.0)})]:
        with pytest.raises(ValueError, match="checkpoint of another"):
            fit(model, data, **options | changes)
    content = bytearray(options["checkpoint"].read_bytes())
    content[len(content) // 2] ^= 1
    options["checkpoint"].write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        fit(model_of(), data, **options)


def test_any_category_labels_are_saved_under_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    bands, model = pd.cut(torch.rand(60).numpy(), 2), model_of()
    data = study().replace(covariates={"band": bands})
    fit(model, data, guide=lw.AutoSNN(model, covariates=["band"]), refine=False).save("~/a.fit")
    assert lw.load("~/a.fit").sample(3, covariates={"band": bands[0]})["k"].shape == (3,)


@pytest.mark.filterwarnings("error")
def test_a_design_starts_when_the_study_did(tmp_path):
    def model(data):
        with pyro.plate("subjects", len(data)):
            made = pyro.sample("made", dist.LogNormal(math.log(10), 0.01))
            states = lw.solve_ode(lambda t, y, x: x - 0.1 * y, [0.0], data.times, args=(made,))
            return lw.observe("y", dist.Normal(states, 0.1), data)

    design = lw.Trajectories([0.0, 2.0, 6.0], subjects=20)
    fit(model, design.replace(values=model(design)), steps=2, refine=False).save(tmp_path / "fit")
    cohort = lw.simulate(lw.load(tmp_path / "fit", model), lw.Trajectories([6.0], subjects=1), 99)
    assert cohort.predictions.median() == pytest.approx(100 * (1 - math.exp(-0.6)), rel=0.01)
