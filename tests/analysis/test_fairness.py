"""On studies that the model itself made, a predictive check's bands hold what they promise."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.data.doses import unroll

RATES = {"relapse": 0.1, "death": 0.3}


def events(data, exact=True, frail=True):
    with pyro.plate("subjects", len(data)):
        own = pyro.sample("z", dist.LogNormal(0.0, 1.0), infer={"keep_prior": True})[..., None]
        for name in data.channels:
            rate = RATES[name] * (own if frail else 1 + 0 * own) + 0 * data.times
            hazard = lw.Hazard(rate * (data.times - data.start[..., None]), rate if exact else None)
            lw.observe(name, hazard, data, channel=name)


def followed(random, kind, count=200):
    times = random.exponential(1 / (random.lognormal(0, 1, (count, 1)) * [*RATES.values()]))
    entry, lost = np.zeros(count), random.uniform(4, 16, count).clip(max=10)
    if kind == "competing":
        end = np.minimum(times.min(1), lost)[:, None]
        return lw.Trajectories(end, (times == end)[:, None] * 1.0, start=0.0, channels=[*RATES])
    time = times[:, 0]
    if kind == "late entry":
        entry = random.choice([0.0, 2.0], count)
        end = np.minimum(entry + time, lost)
        ends, seen = end[:, None], (end < lost)[:, None]
    else:  # of a subject's own visits, only the two around its event are on record
        visits = np.sort(random.uniform(0, 10, (count, 4)), 1)
        after = (visits < time[:, None]).sum(1)
        ends = np.take_along_axis(visits, (after[:, None] + [-1, 0]).clip(0, 3), 1)
        seen = np.column_stack([np.where(after % 4, 0, np.nan), after < 4])
    return lw.Trajectories(ends, seen[..., None] * 1.0, start=entry, channels="relapse")


def outside(table):
    """The shares of the data's statistics that lie below their bands, and above."""
    return (table.observed < table.low).mean(), (table.observed > table.high).mean()


@pytest.mark.parametrize("kind", ["competing", "late entry", "visits"])
def test_curves_of_events(at_prior, kind):
    random = np.random.default_rng(0)
    fit = at_prior(events, followed(random, kind), kwargs={"exact": kind != "visits"})
    checks = [lw.predictive_check(fit, followed(random, kind), 30, seed=i) for i in range(8)]
    shares = pd.concat([x.shares for x in checks]).query("1 < time < 9")
    assert max(outside(shares)) < 0.15
    assert abs((shares.observed - shares["median"]).mean()) < 0.03  # 2.5 standard errors
    wrong = at_prior(events, followed(random, kind), kwargs=fit.kwargs | {"frail": False})
    shares = lw.predictive_check(wrong, followed(random, kind, 600), 20, seed=0).shares
    assert max(outside(shares)) > 0.25


def test_events_in_arms_of_other_risk_and_follow_up(at_prior):
    def model(data, shape=2):
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("z", dist.LogNormal(-2.0, 0.3), infer={"keep_prior": True})
            cumulative = ((own * data.covariates["risk"])[..., None] * data.times) ** shape
            lw.observe(
                "event",
                lw.Hazard(cumulative, shape * cumulative / data.times.clamp(min=1e-9)),
                data,
            )

    def study(risk=(1.0, 2.5) * 150):
        time = np.sqrt(random.exponential(size=300)) / (random.lognormal(-2, 0.3, 300) * risk)
        lost = random.uniform(0, 20 / np.square(risk))
        ends, seen = np.minimum(time, lost)[:, None], 1.0 * (time < lost)[:, None, None]
        return lw.Trajectories(ends, seen, covariates={"risk": risk}, start=0.0)

    random = np.random.default_rng(0)
    fit = at_prior(model, data := study())
    shares = pd.concat([lw.predictive_check(fit, study(), 20, seed=i).shares for i in range(6)])
    assert abs((shares.observed - shares["median"])[shares.time.between(3, 8)].mean()) < 0.025
    assert abs(lw.residuals(fit, data, n=100).iwres.mean()) < 0.1  # a martingale's
    assert lw.goodness_of_fit(fit, data, 19, seed=0).p_value > 0.05
    fit.kwargs = {"shape": 1}
    assert lw.goodness_of_fit(fit, data, 19, seed=0).p_value == 0.05


def test_a_marker_of_subjects_whom_either_of_two_events_removes(at_prior):
    def model(data):
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("z", dist.Normal(0.0, 1.0), infer={"keep_prior": True})[..., None]
            lw.observe("marker", dist.Normal(own + 0 * data.times, 0.1), data, channel="marker")
            for name, rate in RATES.items():
                lw.observe(name, lw.Hazard(rate * own.exp() * data.times), data, channel=name)

    random, visits = np.random.default_rng(0), np.arange(1.0, 5)
    own = random.normal(size=(600, 1))
    ends = np.ceil(random.exponential(np.exp(-own) / [*RATES.values()]))[:, None]
    marker = np.where(visits < ends.min(2), random.normal(own + 0 * visits, 0.1), np.nan)
    seen = np.where((visits <= ends.min(2))[..., None], visits[:, None] == ends, np.nan)
    data = lw.Trajectories(visits, np.dstack([marker, seen]), channels=["marker", *RATES], start=0)
    last = lw.predictive_check(at_prior(model, data), data, 20, seed=0).table.iloc[-2]
    assert last["median"] == pytest.approx(last["observed"], abs=0.12) and last["median"] < -0.5


def test_a_hazard_that_all_share_with_a_column_of_censoring_flags():
    def model(data):
        rate = pyro.sample("rate", dist.LogNormal(-1.0, 1.0))[..., None]
        with pyro.plate("subjects", len(data)):
            lw.observe("event", lw.Hazard(rate * data.times, rate), data)

    times = np.random.default_rng(0).exponential(8, 60)
    ends, seen = times.clip(max=12), times < 12
    frame = pd.DataFrame({"ID": range(60), "TIME": ends, "DV": seen * 1, "CENS": ~seen * 1})
    data = lw.read_table(frame)  # nothing says that they are at risk from time 0 but the model
    fit = lw.fit(model, data, seed=0, progress=False)
    last = lw.predictive_check(fit, data, seed=0).shares.iloc[-1]
    assert last["observed"] == pytest.approx((~seen).mean())
    assert last["median"] == pytest.approx(np.exp(-12 * seen.sum() / ends.sum()), abs=0.04)
    with pytest.raises(ValueError, match="a record of 1 is flagged as censored"):
        model(lw.read_table(frame.assign(DV=1)))


def level(data):
    with pyro.plate("subjects", len(data)):
        own = pyro.sample("level", dist.Normal(1.0, 0.5), infer={"keep_prior": True})
        lw.observe("y", dist.Normal(own[..., None] + 0 * data.times, 1.0), data)


def rounded(random, count=100):
    """Values from 0.5 to 1.5 are reported only as between those two."""
    values = (random.normal(1, 0.5, (count, 1)) + random.normal(0, 1, (count, 4))).ravel()
    within, row = (values > 0.5) & (values <= 1.5), np.arange(4 * count)
    frame = pd.DataFrame({"ID": row // 4, "TIME": row % 4, "DV": np.where(within, 1.5, values)})
    return lw.read_table(frame.assign(CENS=within * 1, LIMIT=np.where(within, 0.5, np.nan)))


@pytest.fixture(scope="module")
def flat(at_prior):
    return at_prior(level, rounded(np.random.default_rng(0)))


def test_values_that_are_known_to_lie_in_an_interval(flat):
    random = np.random.default_rng(1)
    checks = [lw.predictive_check(flat, rounded(random), 60, seed=i) for i in range(8)]
    assert set(checks[0].shares.category) == {"between 0.5 and 1.5"}
    for name in ("table", "shares"):
        assert max(outside(pd.concat([getattr(x, name) for x in checks]))) < 0.15
    assert np.mean([x.coverage for x in checks]) == pytest.approx(0.9, abs=0.02)
    found = lw.residuals(flat, rounded(random))
    assert (found.ipred + found.iwres)[found.censored].between(0.49, 1.51).all()
    assert found[["cwres", "npde"]].std().tolist() == pytest.approx([1, 1], abs=0.12)
    tests = [lw.goodness_of_fit(flat, rounded(random), 9, seed=i).p_value for i in range(3)]
    assert max(tests) > 0.2


OUTCOMES = {
    "counts": (lambda x: dist.Poisson(x.exp()), {}),
    "capped counts": (lambda x: dist.Poisson(x.exp()), {"upper": 3.0}),
    "yes or no": (lambda x: dist.Bernoulli(logits=x), {}),
    "grades": (lambda x: dist.OrderedLogistic(x, torch.tensor([-1.0, 0.5, 2.0])), {}),
    "heavy tails": (lambda x: dist.StudentT(5.0, x, 0.5), {"lower": 0.0}),
    "Laplace": (lambda x: dist.Laplace(x, 0.4), {"lower": 0.0}),
    "skewed": (lambda x: dist.Gamma(2.0, 2 / x.exp()), {"lower": 1.0}),
}


def outcome(noise):
    def model(data):
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("own", dist.Normal(1.0, 0.5), infer={"keep_prior": True})
            return lw.observe("y", noise(own[..., None] - 0.3 * data.times), data)

    return model, lw.Trajectories(torch.arange(5.0), subjects=400)


@pytest.mark.filterwarnings("ignore:There is no ipred")
@pytest.mark.parametrize("kind", OUTCOMES)
def test_residuals_of_every_outcome_are_standard(at_prior, kind):
    model, design = outcome(OUTCOMES[kind][0])
    data = design.replace(values=model(design), **OUTCOMES[kind][1])
    found = lw.residuals(at_prior(model, data[:20]), data, n=100)
    for values in (found[x] for x in ("npde", "cwres") if found[x].notna().any()):
        assert abs(values.mean()) < 0.07 and abs(values.std() - 1) < 0.07  # 3 standard errors


def test_dropout_that_the_model_does_not_state_is_named(at_prior):
    model, design = outcome(lambda x: dist.Normal(x, 0.4))
    values = model(design)
    left = (values < 0).cumsum(1) - (values < 0) * 1 > 0
    data = design.replace(values=values.masked_fill(left, torch.nan))
    with pytest.warns(UserWarning, match="percentiles are of those who stayed"):
        lw.predictive_check(at_prior(model, data[:20]), data, 20)


def test_residuals_of_a_long_record_are_white(flat):
    values = 1 + 0.5 * torch.randn(1, 1, 1).sign() + torch.randn(1, 700, 1)
    found = lw.residuals(flat, lw.Trajectories(torch.arange(700.0), values))
    mean = values.mean() - 1  # the root shrinks the mean, and leaves all else
    expected = values.flatten() - 1 - mean + mean / (1 + 700 * 0.25) ** 0.5
    assert found.cwres.tolist() == pytest.approx(expected.tolist(), abs=2e-3)
    assert abs(found.npde.mean()) < 0.12 and np.corrcoef(found.npde, found.cwres)[0, 1] > 0.9


@pytest.mark.parametrize("times", [[0.5, 1, 2, 24.1], [0.7, 1, 2, 24], 0.1 * np.arange(5, 9)])
def test_decimal_times_on_the_edges_of_the_bins(flat, times):
    values = torch.randn(20, 4, 1)
    edges = [round(times[i], 1) for i in (0, 2, 3)]
    table = lw.predictive_check(flat, lw.Trajectories(times, values), 20, bins=edges).table
    medians = [np.median(values[:, :2]), np.median(values[:, 2:])]
    assert table.query("percentile == 50").observed.tolist() == pytest.approx(medians)


def test_a_sample_before_a_periods_dose_belongs_to_it(flat):
    plan = [(-0.5, 0, 1.0), (0, 100, None), (0.1, 0, 1.0), (24, 100, None), (24.1, 0, 1.0)]
    rows = [(i, period, *row) for i in range(3) for period in (1, 2) for row in plan]
    frame = pd.DataFrame(rows, columns=["ID", "PERIOD", "TIME", "AMT", "DV"])
    data = lw.read_table(frame, occasion="PERIOD")
    check = lw.predictive_check(flat, data, 20, after_dose=True)
    assert check.points.time.tolist() == [-0.5, 0.1, 0.1] * 6


def test_repeats_that_are_never_reached_are_never_unrolled(flat, monkeypatch):
    def watched(*args):
        found = unroll(*args)
        assert found.times.numel() < 100
        return found

    for module in ("doses", "clocks"):
        monkeypatch.setattr(f"pyro_localw2.data.{module}.unroll", watched)
    doses = lw.Doses(0.0, torch.ones(12, 1), additional=100_000, interval=24.0)
    data = lw.Trajectories([1.0, 30.0], torch.randn(12, 2, 1), doses=doses)
    assert set(lw.predictive_check(flat, data, 20, after_dose=True).points.time) == {1, 6}


def test_correction_takes_out_doses_and_nothing_else(at_prior):
    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.3))[..., None]
            size = pyro.sample("size", dist.LogNormal(0.0, 0.3), infer={"keep_prior": True})
            start = (size * data.covariates["dose"]).log()[..., None]
            return lw.observe("y", dist.LogNormal(start - k * data.times, 0.05), data)

    design = lw.Trajectories([1.0, 8.0, 16.0], covariates={"dose": [1.0, 10.0, 100.0] * 4})
    fit = at_prior(model, data := design.replace(values=model(design)))
    points = lw.predictive_check(fit, data, 20, corrected=True).points
    expected = data.values * 10 / data.covariates["dose"][:, None, None]
    assert points.value.tolist() == pytest.approx(expected.flatten().tolist(), rel=1e-4, abs=0)
