"""Local W2 beside the published baselines, and beside pooled and hierarchical posteriors.

    python -m benchmarks.comparison [published] [bayesian] [few] [--seeds 5] [--nuts-seeds 1]
        [--steps 300] [--all-nuts]

Each finished fit is kept under benchmarks/results/, so a second run resumes.
"""

import argparse
import math
import statistics
from functools import partial
from itertools import product

import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw
from pyro_localw2.baselines import compare
from pyro_localw2.problems import Problem, lotka_volterra

from .record import remembered, table, write_section

NOISE = 0.05
HELD_OUT = 50
SEVEN = {
    "local_w2": "local W2",
    "w2": "time-decoupled W2",
    "mmd": "MMD",
    "mse": "MSE",
    "mean_variance": "Mean²+Var",
    "wgan": "WGAN",
    "bnn": "BNN",
}
DESIGNS = {"dense": torch.linspace(0.1, 2, 20), "sparse": torch.tensor([0.5, 2.0])}
POPULATIONS = ("lognormal", "uniform", "two_modes")
CPU = "Times are process CPU seconds on one thread of a shared 2-core machine."


def logistic(population, design):
    """Growth with a closed form, so that NUTS is affordable, and Lotka-Volterra's populations."""

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
        with pyro.plate("subjects", len(data)):
            c = pyro.sample("c", dist.LogNormal(math.log(2.5), 0.3))
            size = torch.sigmoid(c[..., None] * data.times - 3)
            return lw.observe("size", dist.Normal(size, noise[..., None]), data)

    def subjects(n):
        return lw.Trajectories(DESIGNS[design], subjects=n, channels="size")

    return Problem(model, 200, lotka_volterra(population).population, subjects, {"noise": NOISE})


def measure(problem, method, seed, *, model=None, subjects=200, held_out=0, tuning=1, settings=()):
    data, own = problem.generate(seed, subjects + held_out)
    truth, own = problem.truth(), own["c"][:subjects]
    outcome = compare(
        model or problem.model,
        data[:subjects],
        [method],
        truth,
        held_out=data[subjects:] if held_out else 0,
        tuning=tuning,
        options={method: dict(settings)},
        seed=seed,
        progress=False,
    )[method]
    if outcome.status != "ok":
        raise RuntimeError(f"{method}: {outcome.notices}") from outcome.exception
    return {
        **outcome.errors,
        **vars(outcome.cost),
        "own_error": lw.scaled_error(own, outcome.draws["c"]),
        "floor": lw.scaled_error(truth["c"], own),
        "score": float(outcome.scores.mean()) if held_out else None,
        "r_hat": getattr(outcome.fit, "r_hat", None),
        "ess": getattr(outcome.fit, "ess", None),
        "settings": outcome.settings,
        "tried": outcome.tried,
        "notes": outcome.notices,
    }


def mean(runs, name):
    return statistics.fmean(run[name] for run in runs)


def with_range(runs, name):
    values = [run[name] for run in runs]
    spread = f" ({min(values):.2g} to {max(values):.2g})" if len(runs) > 1 else ""
    return f"{mean(runs, name):.2g}{spread}"


def on_lotka_volterra(method, noise, seed, steps):
    """Tuned on the first noisy data set, and with those settings on all the others."""
    first = (noise, seed) == (NOISE, 0)
    work = partial(
        measure,
        lotka_volterra(noise=noise),
        method,
        seed,
        model=lotka_volterra(noise=NOISE).model if method == "bnn" else None,
        held_out=HELD_OUT,
        tuning=3 if first else 1,
        settings={"steps": steps or None} if first else tuned(method, steps),
    )
    key = f"lotka_volterra noise={noise} {method} steps={steps} seed={seed}"
    return remembered("comparison", key, work)


def tuned(method, steps):
    return on_lotka_volterra(method, NOISE, 0, steps)["settings"]


def published(options):
    rows, floors, steps = [], [], options.steps
    # Seed by seed, so that a run that is cut short leaves a whole table for fewer seeds.
    for seed, noise, method in product(range(options.seeds), (NOISE, 0.0), SEVEN):
        on_lotka_volterra(method, noise, seed, steps)
    for noise in (0.0, NOISE):
        for method, label in SEVEN.items():
            runs = [on_lotka_volterra(method, noise, x, steps) for x in range(options.seeds)]
            errors = [mean(runs, name) for name in ("mean_error", "variance_error")]
            errors += [with_range(runs, "scaled_error"), mean(runs, "own_error")]
            cost = mean(runs, "score"), mean(runs, "cpu_seconds"), round(mean(runs, "memory_mb"))
            rows.append([noise, label, *errors, *cost])
            floors += runs
    header = ["noise", "method", "error of mean", "error of variance", "scaled error (range)"]
    header += ["sample error", "held-out score", "CPU s", "added MB"]
    chosen = "; ".join(
        f"{label} {' and '.join(f'{x:g}' for x in rates)}"
        for method, label in SEVEN.items()
        if (rates := [x for name, x in tuned(method, steps).items() if name != "steps"])
    )
    schedule = f"a cosine schedule of {steps} steps" if steps else "the default schedule"
    text = f"""### Seven methods on Lotka-Volterra

`python -m benchmarks.comparison published`. Means over {options.seeds} data sets, each of 200
subjects at 81 times with {HELD_OUT} more held out, and `c ~ U(2, 4)`. The subjects' own values have
a scaled error of {mean(floors, "floor"):.2g}.
Memory is the rise in the process's resident size during a fit. {CPU}

These are not the published settings. Local W2 is the default `LocalW2Loss()`, untuned, and all
seven have the default network and {schedule}.
Each baseline had three fits on the first noisy
data set, and kept the learning rate (for the WGAN, also the critic's) with the best energy score on
the training subjects: {chosen}. Time-decoupled W2 and MMD use 8 random times in a step. The BNN
needs a likelihood, so it fits the model with noise to both kinds of data.

{table(header, rows)}"""
    write_section("comparison-published", text)


def on_logistic(population, design, method, seeds, subjects=200):
    problem, key = logistic(population, design), f"{population} {design} n={subjects} {method}"
    work = partial(measure, problem, method, subjects=subjects)
    return [remembered("comparison", f"{key} seed={x}", partial(work, x)) for x in range(seeds)]


def against_nuts(seeds, everything):
    cases = [(population, "dense", "hierarchical_nuts") for population in POPULATIONS]
    if everything:
        cases += [(population, "sparse", "hierarchical_nuts") for population in POPULATIONS]
        cases += [(*case, "pooled_nuts") for case in product(POPULATIONS, DESIGNS)]
    rows = []
    for population, design, method in cases:
        ours, nuts = (on_logistic(population, design, x, seeds) for x in ("default", method))
        row = [population, design, method.removesuffix("_nuts")]
        row += [f"{max(x['r_hat'] for x in nuts):.3f}", round(min(x["ess"] for x in nuts))]
        for name in ("scaled_error", "cpu_seconds"):
            row += [mean(ours, name), mean(nuts, name), mean(nuts, name) / mean(ours, name)]
        rows.append(row)
    header = ["population", "data", "NUTS model", "R-hat", "ESS", "our error", "its error"]
    return table([*header, "its / ours", "our CPU s", "its CPU s", "its / ours"], rows)


def against_elbo(cases, seeds, subjects):
    methods, rows = ("default", "local_w2", "hierarchical_elbo", "pooled_elbo"), []
    for population, design in cases:
        for method in methods:
            runs = on_logistic(population, design, method, seeds, subjects)
            errors = with_range(runs, "scaled_error"), mean(runs, "own_error"), mean(runs, "floor")
            rows.append([population, design, f"`{method}`", *errors, mean(runs, "cpu_seconds")])
    header = [
        "population",
        "data",
        "method",
        "scaled error (range)",
        "sample error",
        "floor",
        "CPU s",
    ]
    return table(header, rows)


def bayesian(options):
    seeds = min(options.seeds, 3)
    cases = list(product(POPULATIONS, DESIGNS))
    text = f"""### Beside pooled and hierarchical posteriors

`python -m benchmarks.comparison bayesian`. 200 subjects grow as `sigmoid(c t - 3)`, with noise of
SD {NOISE} that every method learns. *Dense* is 20 times and *sparse* is 2. The population of `c` is
log-normal, for which the hierarchical model is exactly right, uniform, or two modes. Errors are
scaled errors. The *floor* is that of the subjects' own values, and *sample error* is against those
values. No method was tuned. {CPU}

NUTS ran 4 chains of 50 warm-up steps and 250 draws, on {options.nuts_seeds} data set(s) a row. Its
time includes the ELBO fit that gives it its start and its coordinates. R-hat is the largest, and
ESS the least, of all sampled numbers.

{against_nuts(options.nuts_seeds, options.all_nuts)}

Hierarchical and pooled posteriors by the ELBO, as means over {seeds} data sets:

{against_elbo(cases, seeds, 200)}"""
    write_section("comparison-bayesian", text)


def few(options):
    text = f"""### Twelve subjects

`python -m benchmarks.comparison few`. The same model, as means over {options.seeds} data sets.

{against_elbo([("lognormal", "dense")], options.seeds, 12)}"""
    write_section("comparison-few", text)


def main():
    parts = {"published": published, "bayesian": bayesian, "few": few}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {list(parts)}")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--nuts-seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=300, help="0 for the default schedule")
    parser.add_argument("--all-nuts", action="store_true", help="also sparse data, and pooled")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{sorted(unknown)} is not among {list(parts)}")
    torch.set_num_threads(1)
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
