"""Every subject's posterior: ``python -m benchmarks.individuals oral``, ``solutions`` or both.

Seconds are of the processor, on one thread, and include the search and every warm-up but NUTS's.
"""

import math
import sys
import time
import warnings
from functools import cache, partial

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import pyro_localw2 as lw

from .record import remembered, table, write_section
from .study_models import bateman, oral, oral_concentration, oral_data, positive

SITES = ("ka", "cl", "v")
DRAWS = 1024


@cache
def oral_fit():
    data, guide = oral_data(), lw.AutoGaussianPopulation(oral)
    return lw.fit(oral, data, guide=guide, seed=0, progress=False), data


def nuts():
    """One chain for all subjects, under the fitted population, in its own white coordinates."""
    fit, data = oral_fit()
    population = fit.sample(200_000, seed=0)
    logs = torch.stack([population[name].log() for name in SITES], 1)
    mean, root, noise = logs.mean(0), torch.linalg.cholesky(logs.T.cov()), population["noise"][0]

    def model():
        with pyro.plate("subjects", len(data)):
            white = pyro.sample("white", dist.Normal(torch.zeros(3), 1.0).to_event(1))
            level = oral_concentration(data, *(mean + white @ root.T).exp().unbind(-1))
            lw.observe("level", dist.Normal(level, noise * level.abs() + 1e-3), data)

    def hook(kernel, params, stage, index):
        if stage == "Warmup":
            start[0] = time.process_time()

    pyro.set_rng_seed(0)
    mcmc, start = MCMC(NUTS(model), 400, 100, disable_progbar=True, hook_fn=hook), [0.0]
    with warnings.catch_warnings(action="ignore"):
        mcmc.run()
    seconds, draws = time.process_time() - start[0], mean + mcmc.get_samples()["white"] @ root.T
    sizes = arviz.ess(arviz.convert_to_dataset(draws[None].numpy()))["x"].values.min(1)
    return described(seconds, sizes, draws)


def described(seconds, sizes, logs):
    moments = {"mean": logs.mean(0).tolist(), "sd": logs.std(0).tolist()}
    return {
        "seconds": seconds,
        "least": float(min(sizes)),
        "median": float(np.median(sizes)),
    } | moments


def ours(sampler):
    fit, data = oral_fit()
    lw.individuals(fit, data[:2], draws=32)
    start = time.process_time()
    found = lw.individuals(fit, data, draws=DRAWS, seed=0, sampler=sampler)
    seconds, sizes = time.process_time() - start, found.effective
    if sampler is None:  # resampling adds its sample error, at most that of independent draws
        sizes = 1 / (1 / sizes + 1 / DRAWS)
    return described(seconds, sizes.numpy(), torch.stack([found.draws[x].log() for x in SITES], 2))


def write_oral(samplers):
    found = {"Pyro's NUTS": remembered("individuals", "nuts", nuts)}
    for name in samplers:
        label = f"`{name}`" if name else "The default"
        found[label] = remembered("individuals", f"oral {name}", partial(ours, name))
    reference, rows = found["Pyro's NUTS"], []
    for label, x in found.items():
        rates = [x[kind] / x["seconds"] for kind in ("least", "median")]
        gap = (np.array(x["mean"]) - reference["mean"]) / reference["sd"]
        times = rates[0] / (reference["least"] / reference["seconds"])
        rows.append([label, x["seconds"], *rates, times, float(np.sqrt(np.mean(gap**2)))])
    header = ["Method", "Seconds", "Effective draws per second, worst subject", "Median subject"]
    header += ["Times NUTS, worst subject", "Gap to NUTS's means, in SDs"]
    write_section("individuals", table(header, rows), "speed.md")


def flip_flop(data):
    with pyro.plate("subjects", len(data)):
        ka, k, v = positive("ka", 0.6), positive("k", 0.25), positive("v", 20.0, 1.0)
        level = 100 / v[..., None] * bateman(data.times, k, ka - k)
        return lw.observe("y", dist.LogNormal(level.log(), 0.02), data)


def aliased(data):
    with pyro.plate("subjects", len(data)):
        w, size = positive("w", 6.0, 0.6)[..., None], positive("size", 1.0, 0.3)[..., None]
        phase = pyro.sample("phase", dist.Normal(0.0, 1.0))[..., None]
        return lw.observe("y", dist.Normal(size * torch.sin(w * data.times + phase), 0.1), data)


def flip_flop_weights(draws, log_prior):
    """The drawn weight of each solution, and what the model's symmetry makes it."""
    ka, k, v = (draws[name] for name in ("ka", "k", "v"))
    odds = log_prior(ka=ka, k=k, v=v) - log_prior(ka=k, k=ka, v=v * k / ka)
    return (ka > k).double().mean(0)[None], odds.where(ka > k, -odds).sigmoid().mean(0)[None]


def aliased_weights(draws, log_prior):
    turns = 2 * math.pi * torch.arange(12)[:, None, None]
    w = draws["w"] % (2 * math.pi)
    w, phase = (
        w.minimum(2 * math.pi - w),
        draws["phase"].where(w < math.pi, math.pi - draws["phase"]),
    )
    terms = [
        log_prior(w=alias) - alias.log() + log_prior(phase=own + turns - 10 * math.pi).logsumexp(0)
        for alias, own in ((turns + w, phase), (turns + 2 * math.pi - w, math.pi - phase))
    ]
    cells = (draws["w"] / math.pi).floor() == torch.arange(24)[:, None, None]
    return cells.double().mean(1), torch.stack(terms, 1).flatten(0, 1).softmax(0).mean(1)


PROBLEMS = {
    "Flip-flop absorption": (flip_flop, [0.25, 0.5, 1, 2, 3, 4, 6, 8, 12], flip_flop_weights),
    "Aliased frequency": (aliased, list(range(1, 13)), aliased_weights),
}


def weight_errors(problem, sampler, seed):
    """The population is the prior, from which the subjects are drawn."""
    model, times, weights = PROBLEMS[problem]
    pyro.set_rng_seed(seed)
    design = lw.Trajectories(times, subjects=40, channels="y")
    data = design.replace(values=model(design))
    untrained = {"steps": 1, "learning_rate": 1e-9, "refine": False, "progress": False}
    with warnings.catch_warnings(action="ignore"):
        fit = lw.fit(model, data, guide=lw.AutoGaussianPopulation(model), **untrained)
        start = time.process_time()
        draws = lw.individuals(fit, data, seed=seed, sampler=sampler).draws
    seconds, population = time.process_time() - start, fit.sample(200_000)

    def log_prior(**values):
        """In unconstrained space."""
        free = {k: (lambda x: x) if k == "phase" else torch.log for k in values}
        moments = {k: torch.std_mean(f(population[k]))[::-1] for k, f in free.items()}
        return sum(dist.Normal(*moments[k]).log_prob(free[k](x)) for k, x in values.items())

    drawn, exact = weights({name: x.double() for name, x in draws.items()}, log_prior)
    return {"seconds": seconds, "errors": (drawn - exact).abs().amax(0).tolist()}


def write_solutions():
    rows = []
    for problem in PROBLEMS:
        for label, sampler in (("The default", None), ("`leap_point`", "leap_point")):
            each = [
                remembered(
                    "individuals",
                    f"{problem} {sampler} {seed}",
                    partial(weight_errors, problem, sampler, seed),
                )
                for seed in (11, 12, 13)
            ]
            errors = np.concatenate([x["errors"] for x in each])
            seconds = float(np.mean([x["seconds"] for x in each]))
            within = f"{(errors < 0.05).sum()} of {len(errors)}"
            rows.append(
                [problem, label, float(errors.mean()), float(errors.max()), within, seconds]
            )
    header = [
        "Problem",
        "Method",
        "Mean error",
        "Largest",
        "Subjects within 0.05",
        "Seconds for 40",
    ]
    write_section("solutions", table(header, rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "oral" in (asked := sys.argv[1:] or ["oral", "solutions"]):
        write_oral([None, "leap_point", "metric_langevin"])
    if "solutions" in asked:
        write_solutions()
