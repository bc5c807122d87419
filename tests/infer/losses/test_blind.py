"""Simulators that no gradient passes through."""

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.infer.losses import objective

TIMES = np.array([0.5, 1, 2, 4])


def decay(level, k):
    mean = float(level) * np.exp(-np.outer(k.numpy(), TIMES))
    return torch.tensor(mean + 0.2 * np.random.randn(*mean.shape))


def model_of(simulate):
    def model(data):
        level = pyro.sample("level", dist.LogNormal(2.0, 0.5))
        with pyro.plate("cells", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.7))
            return lw.observe("y", dist.Delta(simulate(level, k)), data)

    return model


@pytest.fixture(scope="module")
def decays():
    random = np.random.default_rng(0)
    k = 0.5 * np.exp(0.3 * random.normal(size=(60, 1)))
    return lw.Trajectories(
        TIMES, (10 * np.exp(-k * TIMES) + 0.2 * random.normal(size=(60, 4)))[..., None]
    )


def blind_after(model, data, steps=1):
    loss = lw.LocalW2Loss()
    svi = pyro.infer.SVI(model, lw.AutoSNN(model), pyro.optim.Adam({"lr": 0.02}), loss)
    for _ in range(steps):
        svi.step(data)
    return loss._state.blind and sorted(loss._state.blind.sites)


def test_counts_of_birth_and_death_give_the_population(quick):
    def counts(times, k, g):
        return torch.poisson((k / g * (1 - torch.exp(-g * times))).detach()).long()[..., None, None]

    def model(data):
        g = pyro.sample("g", dist.LogNormal(0.0, 1.0))
        with pyro.plate("cells", len(data)):
            k = pyro.sample("k", dist.LogNormal(1.5, 1.0))
            lw.observe("x", dist.Delta(counts(data.times[:, 0], k, g)), data)

    times = torch.tensor([0.5, 1, 2, 4, 8.0]).repeat_interleave(120)
    values = counts(times, 10 * (0.3 * torch.randn(600)).exp(), torch.tensor(0.5))
    fit = quick(model, lw.Trajectories(times[:, None], values, start=0.0), steps=300)
    table = fit.summary()
    found = table.loc["k", "median"], table.loc["k", "sd_log"], table.loc["g", "median"]
    assert found == pytest.approx((10, 0.3, 0.5), rel=0.2) and not fit.notices


def test_only_the_sites_that_need_it_lose_their_gradient(decays):
    def model(data):
        mu, noise = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("mu", "noise"))
        level = pyro.param("level", torch.tensor(5.0))
        with pyro.plate("cells", len(data)):
            k = pyro.sample("k", dist.LogNormal(mu, 1.0))
            mean = level.numpy() * np.exp(-np.outer(k.numpy(), TIMES))
            lw.observe("y", dist.Normal(torch.tensor(mean), noise.exp()), data)

    assert blind_after(model, decays) == ["k", "level"]


def test_a_likelihood_finishes_a_simulator_with_noisy_measurements(decays):
    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
        with pyro.plate("cells", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 1.0))
            mean = torch.tensor(10 * np.exp(-k.detach().numpy()[..., None] * TIMES))
            lw.observe("y", dist.Normal(mean, noise[..., None]), data)

    fit = lw.fit(model, decays, seed=0, progress=False)
    assert fit.estimates()["estimate"]["k", "median"] == pytest.approx(0.5, rel=0.1)
    assert fit.likelihood is not None and not fit.notices


@pytest.mark.parametrize(("share", "blind"), [(1.0, None), (0.2, ["k"])])
def test_a_gradient_that_misses_most_of_an_effect_is_replaced(decays, monkeypatch, share, blind):
    def simulate(level, k):
        return level * torch.exp(-k.detach().lerp(k, share)[..., None] * torch.tensor(TIMES))

    monkeypatch.setattr(objective, "_CHECK_GRADIENTS_AT", 2)
    assert blind_after(model_of(simulate), decays, 2) == blind


def test_an_outcome_with_no_rsample_is_fitted():
    def model(y):
        with pyro.plate("subjects", len(y)):
            pyro.sample("y", dist.Geometric(logits=pyro.sample("x", dist.Normal(0.0, 1.0))), obs=y)

    assert blind_after(model, torch.arange(20.0)) == ["x"]


def test_a_draw_that_raises_is_counted_and_a_bug_is_not(decays, quick):
    def stiff(level, k):
        if (k > 3).any():
            raise ArithmeticError("too stiff")
        return decay(level, k)

    with pytest.warns(UserWarning, match=r"failed or diverged in one step \(ArithmeticError: too"):
        fit = quick(model_of(stiff), decays, steps=4)
    counted = next(x for x in fit.notices if x.endswith("diverged.")).replace(",", "").split()
    assert int(counted[0]) / int(counted[3]) == pytest.approx(0.055, abs=0.03)  # P(k > 3)
    with pytest.raises(ZeroDivisionError):
        quick(model_of(lambda level, k: 1 / 0), decays, steps=1)


@pytest.mark.parametrize(("how", "share"), [("NaN", 0.1), ("raises", 0.003)])
def test_a_draw_that_fails_by_chance_is_run_again_and_not_penalised(decays, quick, how, share):
    def flaky(level, k):
        failed = np.random.rand(len(k)) < share
        if how == "raises" and failed.any():
            raise OSError("crashed")
        return decay(level, k).masked_fill(torch.tensor(failed)[:, None], torch.nan)

    with pytest.warns(UserWarning, match="failed by chance, and were run again"):
        fit = quick(model_of(flaky), decays, steps=8)
    assert not any("penalised" in x for x in fit.notices)
    counted = next(x for x in fit.notices if "by chance" in x).replace(",", "").split()
    assert int(counted[0]) / int(counted[3]) == pytest.approx(
        share, rel=0.25 if how == "NaN" else 0.9
    )


def test_a_shared_value_steps_back_from_where_the_model_raises(decays, quick):
    def bounded(level, k):
        if level > 7.6:
            raise ValueError("no table here")
        return decay(level, k)

    with pytest.warns(UserWarning, match=r"shared \['level'\] \(ValueError: no table here"):
        fit = quick(model_of(bounded), decays, steps=15)
    assert 7.4 < fit.summary().loc["level", "median"] <= 7.6  # from 7.39, towards 10


def test_a_simulator_that_seeds_itself_is_refused(decays, quick):
    def seeding(level, k):
        np.random.seed(0)
        return decay(level, k)

    with pytest.raises(ValueError, match="same random numbers in every run"):
        quick(model_of(seeding), decays, steps=1)


def test_rare_counts_are_not_taken_for_another_model(quick, tmp_path):
    def model(data):
        with pyro.plate("cells", len(data)):
            counts = np.random.poisson(pyro.sample("k", dist.LogNormal(-1.0, 0.3)).numpy())
            lw.observe("x", dist.Delta(torch.tensor(counts)[:, None]), data)

    data = lw.Trajectories([1.0], torch.poisson(torch.full((40, 1, 1), 0.4)))
    for seed in range(3):
        fit = quick(model, data, steps=1, seed=seed)
        fit.save(tmp_path / "counts.fit")
        assert not fit.memory.entangled and lw.load(tmp_path / "counts.fit", model).subjects == 40


def test_the_seed_repeats_numpys_numbers_and_leaves_them_alone(decays, quick):
    before = np.random.get_state()[1].copy()
    first = quick(model_of(decay), decays, steps=3).losses
    assert (np.random.get_state()[1] == before).all()
    np.random.rand()
    assert quick(model_of(decay), decays, steps=3).losses == first


def test_a_checkpoint_resumes_exactly(decays, quick, tmp_path):
    options = {"steps": 55, "checkpoint": tmp_path / "fit.checkpoint"}
    whole = quick(model_of(decay), decays, **options)
    assert quick(model_of(decay), decays, **options).losses == whole.losses


def test_workers_share_the_subjects_and_move_the_same_way(decays, quick):
    sizes = []

    def counted(level, k):
        sizes.append(len(k))
        return decay(level, k)

    with joblib.parallel_config("threading", n_jobs=2):
        table = quick(model_of(counted), decays, steps=40).summary()["median"]
    assert sizes.count(30) >= 40 * 3 * 2
    assert table["k"] < 0.85 and table["level"] > 8  # from 1 and 7.4, towards 0.5 and 10
