"""A rare peak in a ring of SIR compartments, given their data: ``python -m benchmarks.epidemic``.

The problem is that of Cui, Dolgov and Scheichl, arXiv 2209.01941, with two rates in each
compartment. A run resumes where it stopped.
"""

import math
import warnings
from functools import cache, partial
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw
from pyro_localw2.samplers.density import State
from pyro_localw2.samplers.mixtures import fit_mixture

from .record import remembered, table, write_section
from .stochastic_models import as_written

VISITS, FINE = torch.linspace(0, 5, 7)[1:], torch.linspace(0.02, 1.5, 75)
RARE, SOLVES, BATCH, SEEDS = 88.0, 150_000, 3000, range(3)


def rates(t, x, *parameters):
    size = len(x) // 2
    (healthy, infected), infection, recovery = x.view(2, size), parameters[:size], parameters[size:]
    cases = torch.stack(infection) * healthy * infected
    mixing = [(y.roll(1) + y.roll(-1)) / 2 - y for y in (healthy, infected)]
    return torch.cat([mixing[0] - cases, mixing[1] + cases - torch.stack(recovery) * infected])


def infected(parameters, times):
    size = parameters.shape[-1] // 2
    first = torch.arange(size, 0, -1.0)
    states = lw.solve_ode(
        rates, torch.cat([100 - first, first]), times, args=parameters.unbind(-1), t0=0.0
    )
    return states[..., size:]


def ring(data, size):
    with pyro.plate("regions", len(data)):
        parameters = pyro.sample("rates", dist.Uniform(torch.zeros(2 * size), 2.0).to_event(1))
        return lw.observe("infected", dist.Normal(infected(parameters, data.times), 1.0), data)


@cache
def study(size):
    """Data, and a fit that is the model itself."""
    pyro.set_rng_seed(0)
    truth = torch.tensor([0.1, 1.0]).repeat_interleave(size)
    data = lw.Trajectories(
        VISITS, infected(truth, VISITS)[None] + torch.randn(1, 6, size), start=0.0
    )
    return data, as_written(ring, data[[0, 0]], ["rates"], size=size)


def evaluate(size, free):
    """The log posterior of the rates' probits, less a constant, and the last compartment's peak."""
    times, order = torch.cat([VISITS, FINE]).sort()
    with warnings.catch_warnings(action="ignore"):
        paths = infected(2 * torch.special.ndtr(free).float(), times)[:, order.argsort()]
    misses = (paths[:, :6] - study(size)[0].values).square().sum((1, 2))
    return -(misses + free.square().sum(1)) / 2, paths[:, 6:, -1].amax(1)


def weighed(size, proposal, count):
    parts = []
    for _ in range(count // BATCH):
        density, peak = evaluate(size, free := proposal.sample((BATCH,)))
        parts.append((free, density - proposal.log_prob(free), peak))
    return map(torch.cat, zip(*parts, strict=True))


def monte_carlo(size, count=120_000):
    """Peaks under the posterior, by importance sampling from a mixture fitted to `SMC`'s draws."""
    pyro.set_rng_seed(0)
    (smc := lw.samplers.SMC(ring)).run(study(size)[0], size)
    free = torch.special.ndtri(smc.get_samples()["rates"][:, 0].double() / 2)[None]
    mixture = fit_mixture(State(free, free[..., 0], torch.ones_like(free) / free.std(1))).pooled()
    proposal = SimpleNamespace(
        sample=lambda shape: mixture.draw(*shape)[0],
        log_prob=lambda x: mixture.log_prob(x[None])[0],
    )
    _, log_weight, peak = weighed(size, proposal, count)
    weight, (ordered, order) = log_weight.softmax(0), peak.sort(descending=True)
    mild = round(float(ordered[weight[order].cumsum(0) > 0.01][0]), 1)
    share = float(weight @ (peak > mild).double())
    error = float((weight * ((peak > mild).double() - share)).norm())
    return {"mild": mild, "share": share, "error": error}


def by_smc(size, limit, seed):
    """The ratio of two evidences, one of them with the event's edge as a steep sigmoid."""

    def model(steepness):
        free = pyro.sample("free", dist.Normal(torch.zeros(2 * size), 1.0).to_event(1))
        density, peak = evaluate(size, free.reshape(-1, 2 * size))
        edge = torch.nn.functional.logsigmoid(steepness * (peak - limit))
        pyro.factor("data", (density + edge).view(free.shape[:-1]) + free.square().sum(-1) / 2)

    study(size)  # so that it is not made inside the model
    pyro.set_rng_seed(seed)
    smc, log_evidences = lw.samplers.SMC(model, 400), []
    for steepness in (0.0, 10.0):  # the first halves the evidence
        smc.run(steepness)
        log_evidences.append(smc.log_evidence)
    parameters = 2 * torch.special.ndtr(smc.get_samples()["free"])
    return {
        "estimate": math.exp(log_evidences[1] - log_evidences[0]) / 2,
        "rates": parameters.median(0).values.tolist(),
    }


def by_trains(size, limit, seed, solves=SOLVES):
    def margin(cohort):
        return limit - cohort.predictions[..., -1].amax(1)

    data, fit = study(size)
    try:
        result = lw.rare_probability(fit, FINE, margin, given=data, solves=solves, seed=seed)
    except ValueError as error:
        return {"estimate": math.nan, "refused": str(error)}
    return {"estimate": result.estimate, "error": result.error, "solves": result.solves}


def by_cross_entropy(size, limit, seed):
    """One Gaussian, from the prior to the posterior and on to the event. Weights are tempered."""
    torch.manual_seed(seed)
    eye, used, totals = torch.eye(2 * size).double(), 0, []
    proposal = dist.MultivariateNormal(0 * eye[0], eye)
    for goal in (-math.inf, limit):
        done = False
        while not done and used < 0.8 * SOLVES:
            (free, log_weight, peak), used = weighed(size, proposal, BATCH), used + BATCH
            level = min(float(peak.quantile(0.9)), goal)
            free, log_weight, power = free[peak >= level], log_weight[peak >= level], 1.0
            while 1 / (weight := (power * log_weight).softmax(0)).square().sum() < len(free) / 10:
                power *= 0.8
            scatter = free.T.cov(aweights=weight, correction=0)
            proposal = dist.MultivariateNormal(weight @ free, scatter)
            done = level == goal and power == 1
        _, log_weight, peak = weighed(size, proposal, SOLVES // 10)
        totals.append(log_weight[peak >= goal].logsumexp(0))
    return {"estimate": float((totals[1] - totals[0]).exp()), "solves": used + SOLVES // 5}


def main(sizes=(3, 5)):
    def shown(method, size, limit, seeds):
        name = f"{method.__name__} {size} {limit}"
        runs = [
            remembered("epidemic", f"{name} {s}", partial(method, size, limit, s)) for s in seeds
        ]
        return ", ".join("refused" if "refused" in x else f"{x['estimate']:.3g}" for x in runs)

    rows = []
    for size in sizes:
        plain = remembered("epidemic", f"plain {size}", partial(monte_carlo, size))
        for limit, seeds in ((plain["mild"], [0]), (RARE, SEEDS)):
            if limit == RARE:
                known = f"{shown(by_smc, size, limit, [0])} by `SMC`"
            else:
                known = f"{plain['share']:.4f} ± {plain['error']:.4f}"
            both = (shown(x, size, limit, seeds) for x in (by_trains, by_cross_entropy))
            rows.append([size, f"{limit:g}", known, *both])
    header = ["Compartments", "Peak above", "Reference", "`rare_probability`", "Cross-entropy"]
    write_section("epidemic", table(header, rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
