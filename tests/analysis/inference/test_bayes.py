import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from benchmarks.intercepts import ROWS, TIMES, fit, intercept, log_likelihood, log_prior, study
from pyro_localw2.analysis.inference.importance import importance_sample
from pyro_localw2.infer.refining.priors import _of_spreads

DATA = study(8)


@pytest.fixture(scope="module")
def exact():
    grid = np.meshgrid(
        *(np.linspace(*x, 90) for x in [(-3, 5), (0.01, 5), (0.3, 2)]), indexing="ij"
    )
    weights = np.exp(log_likelihood(DATA, *grid) + log_prior(*grid))
    return grid, weights / weights.sum()


@pytest.fixture(scope="module")
def drawn():
    return lw.posterior(fit(intercept("free"), DATA), DATA, draws=400, seed=0)


def agree(summary, rows, exact):
    for row, grid in zip(rows, exact[0], strict=True):
        mean = (grid * exact[1]).sum()
        sd = (np.square(grid - mean) * exact[1]).sum() ** 0.5
        assert summary.loc[row, ["mean", "sd"]].tolist() == pytest.approx([mean, sd], abs=0.12 * sd)


def test_a_free_site_has_the_hyperpriors_of_the_hierarchical_model(drawn, exact):
    agree(drawn.summary(), ROWS["free"], exact)
    assert drawn.converged and drawn.draws["noise"].shape == (400,)


def test_a_hierarchy_is_taken_as_written(exact):
    found = lw.posterior(fit(intercept("noncentred"), DATA), DATA, draws=400, seed=0)
    agree(found.summary(), ROWS["noncentred"], exact)


def test_eight_schools():
    def schools(y, sigma):
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("schools", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)

    data = tuple(torch.tensor([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]]))
    found = lw.posterior(lw.fit(schools, *data, seed=0, progress=False), data, draws=500, seed=0)
    assert [float(found.draws[x].mean()) for x in ("mu", "tau")] == pytest.approx(
        [4.4, 3.6], abs=0.2
    )
    assert pytest.importorskip("arviz") and found.to_arviz().posterior["tau"].shape == (1, 500)


def test_new_subjects_carry_the_doubt(drawn, exact):
    (mu, tau, _), weights = exact
    design = lw.Trajectories(TIMES, subjects=1)
    above = stats.norm(mu, tau).sf(2.0)
    found = lw.probability(drawn, design, lambda x: x.parameters["a"] > 2, 2000, seed=0)
    order = above.ravel().argsort()
    ends = above.ravel()[order[np.searchsorted(weights.ravel()[order].cumsum(), [0.05, 0.95])]]
    assert found.estimate == pytest.approx((above * weights).sum(), abs=0.03)
    assert [found.low, found.high] == pytest.approx(ends, abs=0.08)
    sd = ((tau**2 + (mu - (mu * weights).sum()) ** 2) * weights).sum() ** 0.5
    cohort = lw.simulate(drawn, design, 6400, seed=0)
    assert float(cohort.parameters["a"].std()) == pytest.approx(sd, rel=0.1)
    assert float(drawn.sample(6400, seed=0)["a"].std()) == pytest.approx(sd, rel=0.1)
    assert cohort.auc() == pytest.approx(3 * cohort.parameters["a"], abs=1e-3)


def test_the_hyperprior_of_a_covariance_is_half_normal_sds_and_lkj():
    def entries(x):
        root = torch.diag(x[:3].exp()).index_put(tuple(torch.tril_indices(3, 3, -1)), x[3:])
        sds = root.norm(dim=1)
        return sds, root / sds[:, None]

    def gap(x):
        sds, factor = entries(x)
        chart = torch.func.jacrev(
            lambda x: torch.cat([entries(x)[0], entries(x)[1][tuple(torch.tril_indices(3, 3, -1))]])
        )
        right = dist.HalfNormal(1.0).log_prob(sds).sum() + dist.LKJCholesky(3).log_prob(factor)
        ours = _of_spreads(x[:3], sds**2, torch.zeros(3).bool(), torch.ones(3).bool()) / 2
        return float(right + chart(x).slogdet()[1] + ours)

    assert np.ptp([gap(x) for x in torch.randn(4, 6) / 2]) < 1e-4


def test_the_weights_tell_a_density_that_they_cannot_follow():
    sound = importance_sample(lambda z: z[0] - np.exp(z[0]), 1, 500)
    assert sound.weights @ sound.points[:, 0] == pytest.approx(-np.euler_gamma, abs=0.05)
    ring = importance_sample(lambda z: -1e6 * (z @ z - 4) ** 2, 4, 100)
    assert sound.pareto_k < 0.7 < ring.pareto_k and ring.effective < 25
