"""Tempering and SMC on known answers: ``python -m benchmarks.evidence [part ...]``.

The parts are evidence, modes and flows. A run resumes where it stopped.
"""

import math
from functools import partial
from statistics import fmean

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from scipy import integrate, special, stats

import pyro_localw2 as lw
from pyro_localw2.samplers.density import Density
from pyro_localw2.samplers.flows import fisher_rao, wasserstein
from pyro_localw2.samplers.mixtures import fit_mixture
from pyro_localw2.samplers.targets import ModelTarget

from .record import remembered, run_parts, table, write_section

SEEDS, FLOW = range(3), "wasserstein-fisher-rao"


def regression(size=10, prior=100.0, unit=1.0):
    """Correlated columns and a vague prior. Each case is a model and its log evidence."""
    random = np.random.default_rng(0)
    columns = random.normal(size=(3 * size, size)) + 3 * random.normal(size=(3 * size, 1))
    y = unit * (columns @ random.normal(size=size) + random.normal(size=3 * size))
    covariance = unit**2 * (prior**2 * columns @ columns.T + np.eye(len(y)))
    design, observed = torch.tensor(columns).float(), torch.tensor(y).float()

    def model():
        slopes = pyro.sample("x", dist.Normal(torch.zeros(size), prior * unit).to_event(1))
        pyro.sample("y", dist.Normal(slopes @ design.T, unit).to_event(1), obs=observed)

    return model, stats.multivariate_normal(cov=covariance).logpdf(y)


def two_modes(size=2):
    """Weights 0.3 and 0.7, and SDs 0.2 and 1. The prior only says where to look."""

    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(size), 5.0).mask(False).to_event(1))
        narrow, wide = (dist.Normal(*own).log_prob(x).sum(-1) for own in ((-5.0, 0.2), (5.0, 1.0)))
        pyro.factor("modes", torch.logaddexp(narrow + math.log(0.3), wide + math.log(0.7)))

    return model, 0.0


def schools():
    """Rubin's eight schools in the centred form, which is a funnel."""
    y, sd = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], np.float32)

    def model():
        mean, spread = (
            pyro.sample("mean", dist.Normal(0.0, 5.0)),
            pyro.sample("x", dist.HalfCauchy(5.0)),
        )
        with pyro.plate("schools", 8):
            effect = pyro.sample("effect", dist.Normal(mean, spread))
            pyro.sample("y", dist.Normal(effect, torch.tensor(sd)), obs=torch.tensor(y))

    def given(spread):
        law = stats.multivariate_normal(cov=25 + np.diag(sd**2 + spread**2))
        return law.pdf(y) * stats.halfcauchy.pdf(spread, scale=5)

    return model, math.log(integrate.quad(given, 0, 200, epsabs=0)[0])


def conjugate():
    """Sites on a simplex, an interval and a half-line, in a plate, and a rate in tiny units."""
    counts, events = torch.tensor([30.0, 2.0, 9.0]), torch.tensor([0.0, 40.0])

    def model():
        pyro.sample(
            "n", dist.Multinomial(41, pyro.sample("x", dist.Dirichlet(torch.ones(3)))), obs=counts
        )
        pyro.sample("k", dist.Binomial(20, pyro.sample("p", dist.Beta(2.0, 2.0))), obs=counts[1])
        with pyro.plate("groups", 2):
            rate = pyro.sample("rate", dist.Gamma(2.0, 1e8))
            pyro.sample("events", dist.Poisson(rate * 1e9), obs=events)

    exact = stats.betabinom.logpmf(2, 20, 2, 2) + stats.nbinom.logpmf(events, 2, 1 / 11).sum()
    return model, exact - math.log(special.comb(43, 2))


CASES = {"Regression": regression, "Conjugate": conjugate, "Eight schools": schools}
WAYS = {
    "Tempering": {},
    "Flow": {"flow": FLOW},
    "Flow, Fisher-Rao first": {"flow": FLOW, "first": "fisher-rao"},
}
PARTICLES = 500


def smc(model, way, seed):
    pyro.set_rng_seed(seed)
    (sampler := lw.samplers.SMC(model, PARTICLES, **WAYS[way])).run()
    said, x = sampler.diagnostics(), sampler.get_samples()["x"].reshape(PARTICLES, -1)
    return {
        "evidence": sampler.log_evidence,
        "stated": said["log evidence error"],
        "steps": said["levels"] + said["flow stages"],
        "cost": said["gradients"] + said["evaluations without gradient"],
        "weight": float((x[:, 0] < 0).double().mean()),
    }


def importance(model, count, seed):
    """The mean likelihood of draws from the prior."""
    pyro.set_rng_seed(seed)
    with pyro.validation_enabled(False), pyro.plate("draws", count, dim=-2):
        trace = pyro.poutine.trace(model).get_trace()
    seen = [x for x in trace.nodes.values() if x.get("is_observed")]
    total = sum(x["fn"].log_prob(x["value"]).reshape(count, -1).sum(1) for x in seen)
    return float(total.logsumexp(0)) - math.log(count)


def evidence():
    rows = []
    for name, case in CASES.items():
        model, exact = case()

        def error(values, exact=exact):
            return math.sqrt(fmean((x - exact) ** 2 for x in values))

        for way in WAYS:
            runs = [
                remembered("evidence", f"{name} {way} {s}", partial(smc, model, way, s))
                for s in SEEDS
            ]
            stated, steps, cost = (fmean(x[k] for x in runs) for k in ("stated", "steps", "cost"))
            found = f"{error(x['evidence'] for x in runs):.2g}", f"{stated:.2g}", round(steps)
            rows.append([name, way, *found, round(cost / 1000)])
        count = 1000 * rows[-len(WAYS)][-1]
        plain = error(importance(model, count, seed) for seed in SEEDS)
        rows.append([name, "Importance sampling", float(f"{plain:.2g}"), "", "", count // 1000])
    header = ["Model", "Method", "Error", "Stated", "Steps", "Evaluations (1,000)"]
    write_section("evidence", table(header, rows))


def chain(model, kernel, seed, draws=PARTICLES):
    pyro.set_rng_seed(seed)
    (mcmc := MCMC(kernel(model), draws, 100, disable_progbar=True)).run()
    said = mcmc.diagnostics()
    costs = "gradients", "warm-up gradients", "evaluations without gradient"
    cost = sum(said[x]["chain 0"] for x in costs if x in said)
    return {"weight": float((mcmc.get_samples()["x"][:, 0] < 0).double().mean()), "cost": cost}


def advised(model, seed):
    """Ten draws of the posterior, of which each mode has one at least."""
    size = len(ModelTarget(model, (), {}).like["x"])
    pyro.set_rng_seed(seed)
    narrow = (torch.rand(10, 1) < 0.3).index_fill(0, torch.tensor(0), True)
    draws = torch.where(narrow, -5 + 0.2 * torch.randn(10, size), 5 + torch.randn(10, size))
    return chain(model, partial(lw.samplers.SimulatedTempering, draws={"x": draws}), seed)


def modes():
    methods = {
        "`SimulatedTempering`": partial(chain, kernel=lw.samplers.SimulatedTempering),
        "The same, given 10 draws": advised,
        "`SMC`, tempering": partial(smc, way="Tempering"),
        "`SMC`, flow": partial(smc, way="Flow"),
        "`LeapPoint`": partial(chain, kernel=lw.samplers.LeapPoint),
        "NUTS": partial(chain, kernel=NUTS, draws=100),
    }
    sizes, rows = (2, 5, 10), []
    for name, method in methods.items():
        rows.append([name])
        for size in sizes:
            model = two_modes(size)[0]
            runs = [
                remembered("evidence", f"{name} {size} {s}", partial(method, model, seed=s))
                for s in SEEDS
            ]
            rows[-1].append(", ".join(f"{x['weight']:.2f}" for x in runs))
            if size == sizes[0]:
                cost = round(fmean(x["cost"] for x in runs) / 1000) or ""
        rows[-1].append(cost)
    header = ["Method", *(f"{x} dimensions" for x in sizes), "Evaluations in 2 (1,000)"]
    write_section("modes", table(header, rows))


def exact_flow(mean, variance, target, time):
    """The moments of the flow from a Gaussian to ``Normal(0, sqrt(target))``."""
    rate = 1 + 2 / target
    excess, decay = variance - target, math.exp(-rate * time)
    damping = 1 + excess * (1 - decay) / (rate * target)
    return mean * math.exp(-(1 + 1 / target) * time) / damping, target + excess * decay / damping


def split_flow(mean, variance, target, time, parts):
    """The same of its parts, ``"w"`` and ``"f"``, each solved exactly for this time."""
    for part in parts:
        kept = math.exp(-time / (target if part == "w" else 1))
        if part == "w":
            mean, variance = mean * kept, target + (variance - target) * kept**2
        else:
            precision = kept / variance + (1 - kept) / target
            mean, variance = kept * mean / variance / precision, 1 / precision
    return mean, variance


def particle_flow(mean, variance, target, time, parts, count=20_000):
    """The same by the particles of `SMC`, with no frame."""
    density = Density(None, lambda x: (-x.square().sum(2) / (2 * target), -x / target))
    state = density.at(mean + variance**0.5 * torch.randn(1, count, 1).double())
    for part in parts:
        if part == "w":
            state = wasserstein(density, state, None, (time / 10) ** 0.5, 20)[0]
        else:
            state = state.columns(fisher_rao(state, fit_mixture(state), time)[0])
    return float(state.point.mean()), float(state.point.var())


def flows():
    def divergence(moments, target):
        ratio = moments[1] / target
        return (ratio + moments[0] ** 2 / target - 1 - math.log(ratio)) / 2

    pairs, rows = [(3.0, 9.0, 1.0), (3.0, 1.0, 4.0)], []
    torch.manual_seed(0)
    names = {"wf": "Wasserstein first", "fw": "Fisher-Rao first", "w": "Langevin", "f": "Tempering"}
    for part, name in names.items():
        each = [(f(*x, 0.5, part * 2), x[2]) for x in pairs for f in (particle_flow, split_flow)]
        rows.append([name, *(divergence(*x) for x in each)])
    whole = [divergence(exact_flow(*x, 1.0), x[2]) for x in pairs]
    rows.append(["The flow, unsplit", "", whole[0], "", whole[1]])
    header = ["", "N(3, 9) to N(0, 1)", "Closed form", "N(3, 1) to N(0, 4)", "Closed form"]
    write_section("flows", table(header, rows))


if __name__ == "__main__":
    run_parts(evidence, modes, flows)
