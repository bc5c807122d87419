from importlib.metadata import version

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import linalg, stats

import pyro_localw2 as lw

TIMES = torch.linspace(0, 2, 5)
DESIGN = np.stack([np.ones(5), TIMES.numpy()], 1)


def linear(data):
    with pyro.plate("subjects", len(data)):
        a, b = pyro.sample("a", dist.Normal(1.0, 0.5)), pyro.sample("b", dist.Normal(2.0, 0.3))
        return lw.observe("y", dist.Normal(a[..., None] + b[..., None] * data.times, 0.2), data)


@pytest.fixture(scope="module")
def study():
    """A fit that is the true model, since the model draws every site itself."""
    pyro.set_rng_seed(0)
    design = lw.Trajectories(TIMES, subjects=300)
    data = design.replace(values=linear(design))
    guide = lw.AutoSNN(linear, keep_prior=["a", "b"])
    return lw.fit(linear, data, guide=guide, steps=1, refine=False, progress=False), data


def test_a_linear_model_has_the_textbook_residuals(study):
    fit, data = study
    table = lw.residuals(fit, data[:40], n=100)
    omega, gap = np.diag([0.25, 0.09]), data.values[:40, :, 0].numpy() - DESIGN @ [1, 2]
    covariance = DESIGN @ omega @ DESIGN.T + 0.04 * np.eye(5)
    own = gap @ np.linalg.inv(covariance) @ DESIGN @ omega @ DESIGN.T
    assert table["id"].tolist() == np.repeat(range(40), 5).tolist()
    assert table["pred"].to_numpy() == pytest.approx(np.tile(DESIGN @ [1, 2], 40), abs=2e-3)
    assert table["iwres"].to_numpy() == pytest.approx((gap - own).ravel() / 0.2, abs=0.15)
    expected = gap @ np.linalg.inv(linalg.sqrtm(covariance))
    assert table["cwres"].to_numpy() == pytest.approx(expected.ravel(), abs=0.01)


@pytest.mark.parametrize("lower", [None, 1.8])
def test_npde_is_standard_normal_under_the_true_model_with_or_without_a_limit(study, lower):
    table = lw.residuals(study[0], study[1].replace(lower=lower), n=300)
    assert table["censored"].mean() == pytest.approx(0.24 if lower else 0, abs=0.04)
    for column in ("npde", "cwres"):
        assert stats.kstest(table[column], "norm").pvalue > 0.01


def test_npde_shows_a_wrong_model(study):
    fit, data = study
    table = lw.residuals(fit, data.replace(values=data.values + 0.1 * TIMES[:, None] ** 2), n=200)
    assert table.groupby("time")["npde"].mean().iloc[-1] > 0.3


def test_phenobarbital_beside_nonmem(shared_data):
    import pandas as pd

    from benchmarks import study_models

    data = study_models.phenobarbital_data()
    guide = lw.AutoGaussianPopulation(study_models.phenobarbital, correlated=False)
    fit = lw.fit(study_models.phenobarbital, data, guide=guide, seed=0, progress=False)
    theirs = pd.read_csv(shared_data / "phenobarbital_residuals.txt", sep=r"\s+", skiprows=1)
    ours, theirs = lw.residuals(fit, data), theirs[theirs["AMT"] == 0]
    for name, least in {"pred": 0.995, "ipred": 0.995, "cwres": 0.97, "npde": 0.9}.items():
        assert np.corrcoef(ours[name], theirs[name.upper()])[0, 1] > least


def test_checks_have_strata_edges_and_the_share_below_the_limit(study):
    data = study[1].replace(lower=1.8, covariates={"arm": ["a", "b"] * 150})
    check = lw.predictive_check(study[0], data, 40, by="arm", bins=[0, 0.25, 2], seed=0)
    assert check.table.groupby("stratum")["time"].nunique().to_dict() == {"arm a": 2, "arm b": 2}
    first = check.shares.query("time == 0")
    assert first["observed"].iloc[0] == pytest.approx(
        float((data.values[::2, 0] == 1.8).float().mean())
    )
    assert first["median"].to_numpy() == pytest.approx(stats.norm.cdf(1.8, 1, 0.29**0.5), abs=0.03)
    assert len(lw.plot_predictive_check(check, shares=True)) == 2
    with pytest.raises(ValueError, match="so that no value is left out"):
        lw.predictive_check(study[0], data, 40, bins=[0, 1])
    with pytest.raises(ValueError, match="by names 'sex'"):
        lw.predictive_check(study[0], data, 40, by="sex")


def test_a_trough_never_shares_a_bin_with_the_next_peak(study):
    times = torch.tensor([1.0, 12.0, 23.0, 24.5, 36.0]) + 0.4 * torch.rand(300, 5)
    data = lw.Trajectories(times, study[1].values, doses=lw.Doses([0.0, 24.0], 1.0))
    table = lw.predictive_check(study[0], data, 20, bins=2, seed=0).table
    assert (table["period"] == 1 + (table["time"] > 24)).all()
    assert not table["time"].between(23.4, 24.5).any() and table["period"].nunique() == 2
    since = lw.predictive_check(study[0], data, 20, after_dose=True, seed=0).points["time"]
    assert since.to_numpy() == pytest.approx((times % 24).flatten().numpy(), abs=1e-4)


def test_the_report_is_one_file_in_which_text_stays_text(study, tmp_path):
    evil = "<script>$x_</script>"
    data = study[1][:8].replace(ids=[f"{evil}{i}" for i in range(8)], channels=[evil])
    data = data.replace(covariates={evil: [evil, "b"] * 4})
    fit = study[0]
    page = lw.report(fit, data, tmp_path / "report.html", title=evil).read_text(encoding="utf-8")
    assert "<script>" not in page and "&lt;script&gt;$x_" in page
    assert page.count('src="data:image/png') == page.count("src=") >= 5
    assert f"torch {version('torch')}" in page
    with pytest.raises(FileNotFoundError, match="does not exist"):
        lw.report(fit, data, tmp_path / "absent" / "report.html")
