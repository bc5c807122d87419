"""Unusual subjects stay in the population, and far or mirrored starts end at the maximum."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
TIMES = torch.tensor([0.25, 0.5, 1, 2, 4, 8, 12, 24])


def bolus(times, cl, v):
    return 100 / v * torch.exp(-cl / v * times)


def oral(times, cl, v, ka):
    return ka / (ka - cl / v) * (bolus(times, cl, v) - bolus(times, ka * v, v))


def model_of(curve, **centres):
    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-2.0, 0.5))[..., None]
        with pyro.plate("subjects", len(data)):
            own = [pyro.sample(x, dist.LogNormal(m, 0.5))[..., None] for x, m in centres.items()]
            level = curve(data.times, *own)
            lw.observe("level", dist.Normal(level, noise * level), data)

    return model


def study(curve, own, noise=0.1):
    level = curve(TIMES, *own.T[..., None])
    return lw.Trajectories(TIMES, (level * (1 + noise * torch.randn_like(level)))[..., None])


def fit(model, data):
    return lw.fit(model, data, steps=20, seed=0, progress=False)


def test_two_poor_metabolisers_in_100_stay_in_the_population_and_are_named():
    own = torch.tensor([4.0, 40]) * (torch.tensor([0.15, 0.2]) * torch.randn(100, 2)).exp()
    own[:2, 0] /= 10
    data = study(bolus, own, 0.05)
    with pytest.warns(UserWarning, match=r"Subject\(s\) 0, 1 are far.*component of their own"):
        result = fit(model_of(bolus, cl=1.4, v=3.7), data)
    assert (result.sample(100_000, seed=0)["cl"] < 1.2).float().mean() == pytest.approx(
        0.02, abs=0.005
    )
    found = lw.individuals(result, data[:2], seed=0).summary()["cl"]
    assert found.tolist() == pytest.approx(own[:2, 0].tolist(), rel=0.25)


def test_a_mistyped_value_counts_in_the_likelihood_and_spares_its_subject(tmp_path):
    own = torch.tensor([4.0, 40]) * (0.2 * torch.randn(40, 2)).exp()
    clean, model = study(bolus, own), model_of(bolus, cl=1.4, v=3.7)
    data = clean.replace(
        values=clean.values.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(110.0))
    )
    with pytest.warns(UserWarning, match="subject 3 at time 8, 110, is far.*broad component"):
        result = fit(model, data)
    plain = fit(model, clean)
    assert (
        abs(result.estimates()["estimate"] - plain.estimates()["estimate"])
        < 0.4 * plain.estimates()["se"]
    ).all()
    assert 10 < plain.likelihood.value - result.likelihood.value < 30
    result.save(tmp_path / "fit")
    found = lw.individuals(lw.load(tmp_path / "fit", model), data, seed=0)
    assert found.summary()["cl"][3] == pytest.approx(own[3, 0].item(), rel=0.15)
    assert found.log_likelihood.sum().item() == pytest.approx(result.likelihood.value, abs=0.5)


def test_flip_flop_names_the_other_solution():
    data = study(oral, torch.tensor([4.0, 40, 1]) * (0.2 * torch.randn(30, 3)).exp())
    with pytest.warns(
        UserWarning, match=r"fit equally well: cl .*v [34]\.\d+,.*; and cl .*v [34]\d"
    ):
        fit(model_of(oral, cl=1.4, v=1.4, ka=-2.3), data)


@pytest.mark.parametrize("far", [(2.3, -2.3), (-2.3, -2.3), (2.3, 2.3)])
def test_a_start_ten_times_off_ends_at_the_same_maximum(far):
    data = study(bolus, torch.tensor([4.0, 40]) * (0.25 * torch.randn(30, 2)).exp())
    near, other = (fit(model_of(bolus, cl=1.4 + x, v=3.7 + y), data) for x, y in ((0, 0), far))
    assert other.converged and other.likelihood.value == pytest.approx(
        near.likelihood.value, abs=0.1
    )
    last = other.history.iloc[-1]
    assert last["outcome"] == "score small" and last["gain"] < 0.03
    assert last["log_likelihood"] == pytest.approx(other.likelihood.value, abs=0.05)


STREAM = """$PROBLEM
$DATA data.csv
$INPUT ID TIME AMT DV
$SUBROUTINES ADVAN3 TRANS4
$PK
V1=THETA(1)*EXP(ETA(1))
CL=THETA(2)*EXP(ETA(2))
V2=THETA(3)*EXP(ETA(3))
Q=THETA(4)*EXP(ETA(4))
S1=V1
$ERROR
Y=F*(1+EPS(1))
$THETA (0,10) (0,4) (0,9) (0,30)
$OMEGA (0.02)x4
$SIGMA 0.02
"""


def test_a_stream_reaches_its_maximum_with_two_values_exchanged(tmp_path):
    pytest.importorskip("pharmpy")
    random, rows = np.random.default_rng(0), []
    times = np.array([0.1, 0.2, 0.3, 0.5, 0.75, 1, 2, 4, 8, 12, 18, 24])
    for subject in range(1, 31):
        v1, cl, v2, q = np.array([10, 4, 30, 9]) * np.exp(0.15 * random.normal(size=4))
        rates, modes = np.linalg.eig([[-(cl + q) / v1, q / v2], [q / v1, -q / v2]])
        level = np.exp(times[:, None] * rates) @ (modes[0] * np.linalg.solve(modes, [200, 0])) / v1
        pairs = zip(times, level * (1 + 0.1 * random.normal(size=len(times))), strict=True)
        rows += [f"{subject},0,200,0", *(f"{subject},{t},0,{y:.5f}" for t, y in pairs)]
    (tmp_path / "data.csv").write_text("\n".join(rows))
    (tmp_path / "run.mod").write_text(STREAM)
    model, data = lw.formats.read_nonmem(tmp_path / "run.mod")
    result = fit(model, data)
    assert result.converged and result.likelihood.route == "native code"
    assert model.parameters(result)["THETA_3"] == pytest.approx(30, rel=0.1)
    assert "correlation" not in result.estimates().index.get_level_values(1)


def test_a_subject_who_widens_the_noise_of_a_small_study_is_named(tmp_path):
    """Its dose is in grams, so nothing explains its values, and none is 8 widened SDs out."""

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))[..., None]
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(-2.0, 0.3))[..., None]
            level = data.covariates["dose"][:, None] * torch.exp(-k * data.times)
            lw.observe("y", dist.Normal(level, noise), data)

    times, dose = torch.tensor([1.0, 4, 8, 11]), torch.full((12,), 3.0)
    values = 3 * torch.exp(-0.1 * (0.2 * torch.randn(12, 1)).exp() * times)
    values, dose[6] = (values + 0.1 * torch.randn(12, 4))[..., None], 0.003
    data = lw.Trajectories(
        times, values, covariates={"dose": dose}, ids=[*"abcdef", "MRN", *"ghijk"]
    )
    with pytest.warns(UserWarning, match=r"Subject\(s\) MRN are far"):
        fit = lw.fit(model, data, guide=lw.AutoGaussianPopulation(model), seed=0, progress=False)
    fit.save(path := tmp_path / "study.fit")
    assert b"MRN" not in path.read_bytes() and "far from all" in lw.load(path).notices[0]
