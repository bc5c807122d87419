"""Fits with no likelihood: ``python -m benchmarks.likelihood_free [seeds [studies [peers]]]``.

``seeds`` is for each simulator, ``studies`` for each differentiable kind whose intervals are
counted, and ``peers`` is the number of seeds for pyABC, which must be installed. The one
argument ``snapshots`` times the large study.
"""

import logging
import sys
import tempfile
import time
import warnings
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import pyro_localw2 as lw
from pyro_localw2.infer.verdicts import _Errors as Errors

from . import simulators
from .record import remembered, table, write_section
from .simulators import CASES, MARKERS

BLIND = ["Gillespie", "SciPy ODE", "epidemic"]


def data_of(name, seed):
    """Each kind of study has random numbers of its own. A hidden gradient changes none."""
    return CASES[name].generate(zlib.crc32(f"{name.removeprefix('hidden ')} {seed}".encode()))


def measured(model, data, truth, seed):
    """A default fit, with the CPU time of its standard errors apart."""
    find, spent = Errors.find, []

    def timed(self):
        start = time.process_time()
        result = find(self)
        spent.append(time.process_time() - start)
        return result

    Errors.find, start = timed, time.process_time()
    try:
        fit = lw.fit(model, data, seed=seed, progress=False)
    finally:
        Errors.find = find
    seconds, rows = time.process_time() - start, fit.estimates().loc[[*truth]]
    true = np.array([*truth.values()])
    return {
        "ratios": (rows["estimate"] / true).tolist(),
        "z": ((rows["estimate"] - true) / rows["se"]).tolist(),
        "covered": ((rows["low"] < true) & (true < rows["high"])).tolist(),
        "seconds": seconds,
        "errors": sum(spent),
        "converged": fit.converged,
        "notices": fit.notices,
    }


def ours(name, seed):
    case, simulated = CASES[name], [0]

    def counted(times, **sites):
        values = case.simulate(times, **sites)
        simulated[0] += len(values)
        return values

    result = measured(replace(case, simulate=counted).model, data_of(name, seed), case.truth, seed)
    return result | {"studies": simulated[0] // case.subjects}


def pyabc_fit(name, seed):
    """ABC-SMC, told that the population is log-normal, with as many studies as we simulated."""
    import pyabc

    logging.getLogger("ABC").setLevel(logging.ERROR)
    case, data, budget = CASES[name], data_of(name, seed), run(ours, name, seed)["studies"]
    times, priors = data.times.numpy(), {}
    for site, (centre, *_) in (case.shared | case.own).items():
        priors[site] = pyabc.RV("norm", centre, 0.7)
    priors |= {f"{site}_sd": pyabc.RV("uniform", 0.0, 1.0) for site in case.own}

    def summaries(values):
        """The mean and log SD at each time, and the correlation of successive times."""
        paths = values.reshape(-1, 200).T if name == "Gillespie" else values[..., 0]
        parts = [paths.mean(0), np.log(paths.std(0) + 1e-3)]
        if name != "Gillespie":
            parts.append(np.nan_to_num(np.diag(np.corrcoef(paths.T), 1)))
        return {f"s{i}": x for i, x in enumerate(np.concatenate(parts))}

    def simulate(theta):
        sites = {site: np.exp(theta[site]) for site in case.shared}
        for site in case.own:
            sites[site] = np.exp(theta[site] + theta[f"{site}_sd"] * np.random.randn(len(data)))
        return summaries(case.simulate(times, **sites))

    np.random.seed(seed)
    start, distance = time.process_time(), pyabc.AdaptivePNormDistance(p=1)
    abc = pyabc.ABCSMC(
        simulate, pyabc.Distribution(**priors), distance, 50, sampler=pyabc.SingleCoreSampler()
    )
    with tempfile.TemporaryDirectory() as folder:
        abc.new(f"sqlite:///{folder}/abc.db", summaries(data.values.numpy()))
        history = abc.run(max_total_nr_simulations=budget)
        (draws, weights), studies = history.get_distribution(), history.total_nr_simulations
    ratios = [
        (weights @ draws[f"{site}_sd"] if kind == "sd_log" else np.exp(weights @ draws[site])) / x
        for (site, kind), x in case.truth.items()
    ]
    return {"ratios": ratios, "seconds": time.process_time() - start, "studies": int(studies)}


def snapshots():
    lw.fit(simulators.markers, simulators.marker_data(20_000, 1), steps=8, progress=False)
    data, start = simulators.marker_data(100_000, 0), time.perf_counter()
    result = measured(simulators.markers, data, MARKERS, 0)
    write_section(
        "snapshots",
        f"The fit {'converges' if result['converged'] else 'does not converge'} in "
        f"{time.perf_counter() - start:.0f} s, with its standard errors. The worst of its "
        f"{len(MARKERS)} estimates is {max(abs(x - 1) for x in result['ratios']):.1%} off.",
        "speed.md",
    )


def from_percentiles(_, seed):
    fit = lw.fit(
        simulators.elimination, simulators.percentiles(500, seed), seed=seed, progress=False
    )
    truth = simulators.two_classes(20_000).sort().values
    normal = torch.randn(20_000).sort().values
    gaussian = truth.mean() + normal * (normal * truth).mean()
    errors = [lw.scaled_error(truth, x) for x in (fit.sample(20_000, seed=0)["k"], gaussian)]
    return dict(zip(("error", "gaussian"), errors, strict=True))


def run(measure, name, seed):
    key = f"{measure.__name__} {name} {seed}"
    return remembered("likelihood_free", key, partial(measure, name, seed))


def pooled(results, key):
    return np.hstack([x[key] for x in results])


def error(results):
    return float(np.sqrt(np.mean(np.log(pooled(results, "ratios")) ** 2)))


def mean(results, key):
    return float(pooled(results, key).mean())


def main(seeds=10, studies=100, peers=10):
    counts = dict.fromkeys([*BLIND, "hidden decay"], seeds) | {
        "decay": studies,
        "no noise": studies,
    }
    fits = {name: [run(ours, name, seed) for seed in range(n)] for name, n in counts.items()}
    rows = []
    for name, results in (fits | {"all": [x for each in fits.values() for x in each]}).items():
        ratios, z = pooled(results, "ratios"), pooled(results, "z")
        near = (abs(ratios - 1) < 0.15) | (abs(z) < 2)
        share = mean(results, "errors") / (mean(results, "seconds") - mean(results, "errors"))
        cells = [f"{near.sum()} of {near.size}", f"{mean(results, 'covered'):.0%}", f"{share:.0%}"]
        rows.append([name, len(results), error(results), *cells])
    header = ["Study", "Seeds", "Error", "Within 15% or 2 SE", "90% intervals cover", "Their cost"]
    parts = [table(header, rows)]
    rows = []
    for name in BLIND if peers else ():
        both = fits[name][:peers], [run(pyabc_fit, name, seed) for seed in range(peers)]
        ratio = mean(both[0], "seconds") / mean(both[1], "seconds")
        simulated = [f"{mean(x, 'studies'):,.0f}" for x in both]
        rows.append([name, peers, *map(error, both), *simulated, ratio])
    header = ["Simulator", "Seeds", "Error", "pyABC's", "Studies simulated", "pyABC's"]
    parts += [table([*header, "CPU time / pyABC's"], rows)] if rows else []
    hidden = error(fits["hidden decay"]) / error(fits["decay"][:seeds])
    shapes = [run(from_percentiles, "two classes", seed) for seed in range(min(seeds, 5))]
    errors = [x["error"] for x in shapes]
    parts.append(
        f"On the same {seeds} studies, hiding the gradient multiplies the error by {hidden:.2f}. "
        "Two classes, from five percentiles of 500 subjects at five times, have a scaled error of "
        f"{min(errors):.3f} to {max(errors):.3f} over {len(errors)} seeds, where the best "
        f"Gaussian has {mean(shapes, 'gaussian'):.2f}."
    )
    write_section("likelihood_free", "\n\n".join(parts))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["snapshots"]:
        snapshots()
    else:
        main(*map(int, sys.argv[1:]))
