"""Known evidences, known weights of modes, and the flow between two Gaussians."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC
from scipy import integrate, special, stats

import pyro_localw2 as lw
from benchmarks import evidence
from benchmarks.evidence import FLOW, exact_flow, particle_flow, split_flow, two_modes
from pyro_localw2.samplers.annealing import anneal
from pyro_localw2.samplers.density import Density
from pyro_localw2.samplers.mixtures import Mixture
from pyro_localw2.samplers.tempering import Ladder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
UNIT = Mixture(*(torch.tensor(x).double() for x in ([[0]], [[[0]]], [[[1]]])))


def smc(model, *args, particles=300, flow="tempering", **options):
    (sampler := lw.samplers.SMC(model, particles, flow, **options)).run(*args)
    return sampler


def improper():
    def model():
        rate = pyro.sample("x", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.sample("y", dist.Exponential(rate), obs=torch.tensor(2.0))

    return model, math.log(0.25)


def walled():
    def model():
        pyro.factor("wall", torch.where(pyro.sample("x", dist.Normal(0.0, 1.0)) > 1, 0, -math.inf))

    return model, stats.norm.logsf(1)


def vague():
    """Most draws of this precision underflow."""

    def model():
        precision = pyro.sample("x", dist.Gamma(0.001, 0.001))
        with pyro.plate("values", 2):
            pyro.sample("y", dist.Normal(0.0, precision.rsqrt()), obs=torch.tensor([1.0, -2.0]))

    gammas = special.gammaln(1.001) - special.gammaln(0.001)
    return model, 0.001 * math.log(0.001) + gammas - 1.001 * math.log(2.501) - math.log(2 * math.pi)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (evidence.regression(3, unit=1e-6), {}),
        (evidence.regression(unit=1e6), {"flow": FLOW, "first": "fisher-rao"}),
        (evidence.conjugate(), {"flow": FLOW}),
        (improper(), {}),
        (walled(), {}),
        (vague(), {}),
    ],
)
def test_a_known_evidence(case, options):
    sampler = smc(case[0], **options)
    error = abs(sampler.log_evidence - case[1])
    assert error < min(0.12, 4 * sampler.diagnostics()["log evidence error"] + 0.01)


def test_the_draws_of_a_conjugate_model_with_arguments():
    def model(observed):
        with pyro.plate("groups", 2):
            pyro.sample("n", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=observed)

    rate = smc(model, torch.tensor([1.0, 30.0]), particles=301).get_samples()["rate"]
    assert rate.shape == (301, 2)
    assert stats.kstest(stats.gamma([3, 32], scale=0.5).cdf(rate).ravel(), "uniform").pvalue > 0.01


@pytest.mark.parametrize("flow", ["tempering", FLOW])
def test_the_weights_of_separated_modes(flow):
    sampler = smc(two_modes()[0], particles=600, flow=flow)
    x = sampler.get_samples()["x"][:, 0]
    assert float((x < 0).double().mean()) == pytest.approx(0.3, abs=0.06)
    assert float(x[x < 0].std()) == pytest.approx(0.2, rel=0.2) and abs(sampler.log_evidence) < 0.05


def test_each_level_has_its_own_evidence():
    """The last level's is replaced by a better estimate, which would hide a fault in these."""
    prior, target = (Density.by_autograd(lambda x, k=k: -k * x[..., 0] ** 2 / 2) for k in (1, 1e4))
    levels = anneal(prior, target, torch.randn(1, 1000, 1).double(), 0.0, UNIT).levels[:-1]
    exact = [-math.log(1 + 9999 * x.power) / 2 for x in levels]
    assert len(levels) > 3 and [x.log_evidence for x in levels] == pytest.approx(exact, abs=0.15)


def test_the_ladder_alone_carries_chains_out_of_one_mode():
    def log_prob(x):
        narrow, wide = (dist.Normal(*own).log_prob(x[..., 0]) for own in ((-3.0, 0.2), (3.0, 0.4)))
        return torch.logaddexp(narrow + math.log(0.3), wide + math.log(0.7))

    prior = Density.by_autograd(lambda x: dist.Normal(0.0, 3.0).log_prob(x[..., 0]))
    target, seen = Density.by_autograd(log_prob), []
    levels = anneal(prior, target, 3 * torch.randn(1, 300, 1).double(), 0.0, UNIT).levels
    ladder = Ladder(prior, target, levels, 300)
    ladder.points = torch.full_like(ladder.points, 3.0)
    for _ in range(90):
        ladder.sweep(jumps=False)
        seen.append(ladder.points[0, ladder.level == ladder.top, 0] < 0)
    assert float(torch.cat(seen[70:]).double().mean()) == pytest.approx(0.3, abs=0.08)


def test_one_given_draw_finds_a_mode_that_the_prior_hides_and_its_weight_is_put_right():
    draws = {"x": torch.tensor([-5.0] + [5.0] * 19)[:, None].expand(-1, 8)}
    kernel = lw.samplers.SimulatedTempering(two_modes(8)[0], draws=draws)
    (mcmc := MCMC(kernel, 500, 0, disable_progbar=True)).run()
    assert float((mcmc.get_samples()["x"] < 0).double().mean()) == pytest.approx(0.3, abs=0.07)
    assert abs(mcmc.diagnostics()["log evidence"]["chain 0"]) < 0.1


def test_the_closed_form_solves_the_flow():
    def slopes(t, y):
        return [-(1 + y[1]) * y[0] / 4, 2 + y[1] - (2 + y[1]) * y[1] / 4]

    solved = integrate.solve_ivp(slopes, (0, 1), [3, 1], rtol=1e-8).y[:, -1]
    assert exact_flow(3, 1, 4, 1) == pytest.approx(solved, rel=1e-4)


@pytest.mark.parametrize("order", ["wf", "fw"])
def test_particles_follow_the_flow_between_two_gaussians(order):
    start = 3.0, 9.0, 1.0
    found = particle_flow(*start, 0.5, order, 8000)
    assert found == pytest.approx(split_flow(*start, 0.5, order), abs=0.08)
    assert found != pytest.approx(split_flow(*start, 0.5, order[::-1]), abs=0.2)
    fine = particle_flow(*start, 0.05, order * 10, 4000)
    assert fine == pytest.approx(exact_flow(*start, 0.5), abs=0.15)


def test_what_cannot_be_tempered_is_refused():
    def broken():
        pyro.factor("term", math.nan * pyro.sample("x", dist.Normal(0.0, 1.0)))

    with pytest.raises(ValueError, match="site 'term' is not finite at 50 of 50 draws"):
        smc(broken, particles=50)
    with pytest.raises(ValueError, match="flow='wfr' is not one of"):
        lw.samplers.SMC(broken, flow="wfr")
    with pytest.raises(RuntimeError, match="Call run"):
        lw.samplers.SMC(broken).get_samples()
    with pytest.raises(ValueError, match="one more axis on the left"):
        MCMC(lw.samplers.SimulatedTempering(broken, draws={"x": torch.zeros(())}), 1).run()
