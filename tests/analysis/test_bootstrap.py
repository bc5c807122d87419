import os

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from pyro_localw2.analysis import refitting
from pyro_localw2.population.intervals import interval_of

QUICK = {"steps": 3, "progress": False}


def fingerprints(boot):
    return [float(fit.sample(1, seed=0)["slope"]) for fit in boot.refits]


def test_widths_match_the_textbook(boot):
    summary, t = boot.summary(), stats.t.ppf(0.95, 10)
    for site, sd in (("intercept", 0.5), ("slope", 0.3)):
        median, spread = summary.loc[site, "median"], summary.loc[site, "sd"]
        assert 0.5 < (median.high - median.low) / (2 * t * sd / 80**0.5) < 2.5
        assert 0.5 < np.log(spread.high / spread.low) / (2 * t / 160**0.5) < 2.5
        assert median.estimate == pytest.approx(boot.fit.summary().loc[site, "median"])
    noise, pair = summary.loc["noise", "value"], summary.loc["intercept, slope", "correlation"]
    assert 0.07 < noise.low < noise.estimate < noise.high < 0.14
    assert 0.5 < (pair.high - pair.low) / (2 * t / 80**0.5) < 2.5


def test_any_function_of_the_population(boot):
    found = boot.interval(lambda draws: draws["slope"].std(), scale="log", debias=True)
    assert found == pytest.approx(tuple(boot.summary().loc["slope", "sd"]), rel=1e-3)
    wider = boot.interval(lambda draws: draws["slope"].std(), 0.99, scale="log", debias=True)
    assert wider.low < found.low < found.high < wider.high
    with pytest.raises(ValueError, match="20000 numbers"):
        boot.interval(lambda draws: draws["slope"])
    with pytest.raises(ValueError, match="not all finite"):
        boot.interval(lambda draws: -draws["slope"].mean(), scale="log")


@pytest.mark.parametrize("refits", [4, 40])
def test_an_estimator_that_shrinks_a_spread_is_still_covered(refits):
    generator, hits = np.random.default_rng(0), []
    for _ in range(1000):
        estimate = np.exp(-0.15 + 0.1 * generator.normal())
        replicates = estimate * np.exp(-0.15 + 0.1 * generator.normal(size=refits))
        found = interval_of(estimate, replicates, 1000, 0.9, "log", debias=True)
        hits.append(found.low < 1 < found.high)
    assert np.mean(hits) == pytest.approx(0.9, abs=0.03)


def test_an_interrupted_run_resumes(lines, tmp_path, monkeypatch):
    whole = lw.bootstrap(lines.fit, lines.data, 4, seed=1, **QUICK)
    steps, step = [], refitting.run_stages

    def counted(*given):
        steps.append(1)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return step(*given)

    monkeypatch.setattr(refitting, "run_stages", counted)
    with pytest.raises(KeyboardInterrupt):
        lw.bootstrap(lines.fit, lines.data, 4, seed=1, checkpoint=tmp_path, **QUICK)
    resumed = lw.bootstrap(lines.fit, lines.data, 4, checkpoint=tmp_path, **QUICK)
    assert len(steps) == 3 + 2
    assert fingerprints(resumed) == fingerprints(whole) and len(set(fingerprints(whole))) == 4
    with pytest.raises(ValueError, match="bootstrap of another"):
        lw.bootstrap(lines.fit, lines.data, 4, seed=2, checkpoint=tmp_path, **QUICK)
    slower = lines.data.replace(times=2 * lines.data.times)
    with pytest.raises(ValueError, match="other measurements or designs"):
        lw.bootstrap(lines.fit, slower, 4, seed=1, checkpoint=tmp_path, **QUICK)


@pytest.fixture
def signing(lines, tmp_path):
    """The fit of the lines, with a model that leaves the id of each process that runs it."""
    inner = lines.model

    def model(data):
        (tmp_path / f"{os.getpid()}.pid").touch()
        inner(data)

    lines.fit.save(tmp_path / "lines.fit")
    return lw.load(tmp_path / "lines.fit", model)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_workers_give_the_serial_result(lines, signing, tmp_path, backend):
    serial = lw.bootstrap(lines.fit, lines.data, 3, seed=0, **QUICK)
    with joblib.parallel_config(backend):
        shared = lw.bootstrap(signing, lines.data, 3, seed=0, n_jobs=2, **QUICK)
    assert fingerprints(shared) == pytest.approx(fingerprints(serial), rel=1e-5)
    assert (len(list(tmp_path.glob("*.pid"))) > 1) == (backend == "loky")


def test_a_dask_cluster_gives_the_serial_result(lines, signing, tmp_path):
    distributed = pytest.importorskip("distributed")

    def work(fit):
        folds = lw.cross_validate(fit, lines.data[:8], 2, draws=32, seed=0, **QUICK)
        return [*fingerprints(lw.bootstrap(fit, lines.data, 3, seed=0, **QUICK)), *folds.score]

    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path,
    )
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config("dask"):
        found, workers = work(signing), set(client.run(os.getpid).values())
    assert workers & {int(path.stem) for path in tmp_path.glob("*.pid")}
    assert found == pytest.approx(work(lines.fit), rel=1e-4)


def test_params_and_modules_start_from_the_fit_and_are_left_alone(lines):
    layer = torch.nn.Linear(1, 1, bias=False)

    def model(data):
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        trend = pyro.module("layer", layer)(data.times[:, None])[:, 0]
        with pyro.plate("subjects", len(data)):
            level = pyro.sample("level", dist.Normal(2.0, 0.5))
            lw.observe("y", dist.Normal(level[..., None] + trend, noise), data)

    fit = lw.fit(
        model, lines.data, steps=45, learning_rate=0.1, seed=0, progress=False, refine=False
    )
    layer.weight.data.fill_(-7.0)
    store = {name: x.clone() for name, x in pyro.get_param_store().items()}
    for refit in lw.bootstrap(fit, lines.data, 3, seed=0, **QUICK).refits:
        for name, value in fit.params.items():
            assert 0 < abs(refit.params[name] - value) < 0.06
    assert fit.params["noise"] < 0.7 and layer.weight.item() == -7
    assert all(torch.equal(x, store[name]) for name, x in pyro.get_param_store().items())
    assert lw.simulate(fit, lines.data, 2000).values[:, -1].mean() == pytest.approx(5, abs=0.5)


def test_a_loss_with_its_own_context_is_resampled_with_the_subjects(at_prior, monkeypatch):
    def model(values):
        with pyro.plate("subjects", len(values)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(x, 0.1), obs=values)

    values, aligned, start = torch.randn(20), [], lw.LocalW2Loss.measure
    fit = at_prior(model, values, loss=lw.LocalW2Loss(context=values[:, None]))

    def checked(self, study, *rest):
        aligned.append(torch.equal(study.context.float().flatten(), study.observed.flatten()))
        return start(self, study, *rest)

    monkeypatch.setattr(lw.LocalW2Loss, "measure", checked)
    lw.bootstrap(fit, values, 3, **QUICK)
    assert aligned == [True] * 3


def test_every_feature_at_once(clinic):
    summary = lw.bootstrap(clinic.fit, clinic.data, 3, seed=0, **QUICK).summary()
    assert summary.loc["fast=1", "share"].estimate == pytest.approx(0.3, abs=0.02)
    assert summary.loc["gain", "value"].estimate == pytest.approx(2)
    assert (summary.low < summary.high).all()


def test_cross_validation_prefers_the_model_that_made_the_data(lines, at_prior):
    def parallel_lines(data):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.7))
        with pyro.plate("subjects", len(data)):
            intercept = pyro.sample("intercept", dist.Normal(2.0, 1.0))
            lw.observe("y", dist.Normal(intercept[..., None] + data.times, noise[..., None]), data)

    options = {"steps": 150, "draws": 64, "seed": 0, "progress": False}
    right = lw.cross_validate(lines.fit, lines.data, 2, **options)
    wrong = lw.cross_validate(at_prior(parallel_lines, lines.data), lines.data, 2, **options)
    gain, times = right.against(wrong), lines.data.times
    total = 0.25 + 0.09 * times * times[:, None] + 0.01 * torch.eye(6)
    truth = dist.MultivariateNormal(2 + times, total).log_prob(lines.data.values[..., 0])
    assert gain.total > 4 * gain.standard_error and torch.equal(right.fold, wrong.fold)
    assert -1 < right.log_likelihood.mean() - truth.mean() < 0.1
    assert np.corrcoef(right.log_likelihood, truth)[0, 1] > 0.85
    assert [fit.subjects for fit in right.fits] == [40, 40]


def test_a_fold_knows_nothing_of_the_fit(lines, quick):
    fit = quick(lines.model, lines.data, steps=100)
    assert fit.summary().loc["slope", "sd"] < 0.4
    folds = lw.cross_validate(fit, lines.data[:6], 2, steps=1, draws=32, seed=0, progress=False)
    assert folds.fits[0].summary().loc["slope", "sd"] == pytest.approx(0.6, rel=0.2)
