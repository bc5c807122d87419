"""Is the likelihood stage exact, do its intervals cover, and how does its cost grow?

python -m benchmarks.likelihood [exact] [coverage] [streams] [growth]
"""

import multiprocessing
import resource
import tempfile
import time
import warnings
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw

from .quadrature import FAMILIES, SPELLINGS, Study
from .record import DATA, patience, remembered, run_parts, table, write_section

SEEDS = range(5000, 5200)
PATIENCE = 40
"""CPU seconds for one stream."""


def fit(model, *data, **options):
    return lw.fit(model, *data, seed=0, progress=False, **options)


def exact():
    def measure(seed):
        study = Study(seed)
        reference = remembered("quadrature", str(seed), study.exact)
        return reference and {x: study.faults(x, *reference) for x in SPELLINGS[:3]}

    found = [remembered("likelihood", f"exact {x}", partial(measure, x)) for x in SEEDS]
    found = [x for x in found if x]
    right = [f"{sum(not x[name] for x in found)} of {len(found)}" for name in SPELLINGS[:3]]
    write_section("exact", table(["Free", "`Normal(mu, sd)`", "`mu + sd * z`"], [right]))


def of_family(name, seed):
    family = next(x for x in FAMILIES if x.outcome.__name__ == name)
    study = Study(20_000 + seed, family, subjects=(100,))
    return study.fitted("free", gaussian=False)[1], [*study.truth.values()]


def two_classes_fit(seed, subjects=100):
    """The second class eliminates three times as fast. The model does not know of classes."""
    torch.manual_seed(30_000 + seed)
    times, fast = torch.tensor([0.25, 0.5, 1.0, 2.0]), torch.rand(subjects, 1) < 0.3
    rate = 0.5 * 3.0**fast * (0.2 * torch.randn(subjects, 1)).exp()
    values = torch.exp(-rate * times) + 0.03 * torch.randn(subjects, 4)

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-2.5, 1.0))[..., None]
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 1.0))[..., None]
            lw.observe("y", dist.Normal(torch.exp(-k * data.times), noise), data)

    return fit(model, data := lw.Trajectories(times, values[..., None])), data


def two_classes(seed):
    found = two_classes_fit(seed)[0].estimates()
    median = 0.5 * np.exp(0.2 * 0.565949)  # the quantile 0.5 / 0.7 of the slow class
    truth = {("noise", "value"): 0.03, ("k", "median"): median}
    truth["k", "sd_log"] = (0.2**2 + 0.3 * 0.7 * np.log(3) ** 2) ** 0.5
    return found.loc[[*truth]], [*truth.values()]


def repeated(name, study):
    """``(200, 2, rows)``: whether each interval covers, and each estimate."""

    def measure(seed):
        found, truth = study(seed)
        covers = (found["low"] <= truth) & (found["high"] >= truth)
        return [covers.tolist(), found["estimate"].tolist()]

    return np.array(
        [remembered("likelihood", f"{name} {x}", partial(measure, x)) for x in range(200)]
    )


def coverage():
    families = {"Continuous": "emax", "Binary": "binary", "Ordinal": "ordinal"}
    studies = {name: partial(of_family, x) for name, x in families.items()}
    rows = []
    for name, study in (studies | {"Two classes": two_classes}).items():
        each = repeated(name, study)[:, 0].mean(0)
        rows.append([name, f"{each.mean():.1%}", f"{each.min():.1%} to {each.max():.1%}"])
    write_section("outcome-coverage", table(["Study", "Covered", "By row"], rows))


def one_stream(model, data, values):
    """Our OFV at NONMEM's estimates, and at the end of a fit from the stream's initial ones."""
    try:
        with patience(PATIENCE):
            start, ours = time.process_time(), fit(model, data, refine=True)
            seconds = time.process_time() - start
            theirs = lw.from_model(model, data, values).likelihood
    except TimeoutError:
        return {"failed": f"Not finished in {PATIENCE} s"}
    except ValueError as error:
        return {"failed": repr(error)[:200]}
    error = 2 * (ours.likelihood.error + theirs.error)
    both = {"ours": ours.likelihood.ofv, "theirs": theirs.ofv, "error": error}
    return both | {"converged": ours.converged, "seconds": seconds}


def finished_runs(folder):
    """Each distinct stream that is read, and has final estimates."""
    seen = set()
    for path in sorted(x for x in folder.rglob("*") if x.suffix in (".mod", ".ctl", ".nmctl")):
        if (results := path.with_suffix(".ext")).exists():
            try:
                model, data = lw.formats.read_nonmem(path)
                values = model.values_from(results)
            except ValueError:
                continue
            if not (model.planned or model.priors or repr(values) in seen):
                seen.add(repr(values))
                yield str(path.relative_to(folder)), model, data, values


def streams():
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(DATA / "streams.zip") as archive:
        archive.extractall(folder)
        found = {
            name: remembered("likelihood", name, partial(one_stream, *run))
            for name, *run in finished_runs(Path(folder))
        }
    rows = [
        [f"`{Path(name).name}`", x.get("failed") or f"{x['ours'] - x['theirs']:+.1f}"]
        for name, x in found.items()
        if "failed" in x or x["ours"] > x["theirs"] + 0.5 + x["error"]
    ]
    text = f"{len(found) - len(rows)} of {len(found)} are no worse."
    write_section("maxima", f"{text}\n\n{table(['Stream', 'OFV'], rows)}" if rows else text)


def cost(subjects, times, shared):
    """Of a warm fit: CPU seconds, and the rise of the process's peak in MB."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    def model(data, x):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))[..., None]
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(shared), 0.3).to_event(1))
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.LogNormal(2.0, 1.0))[..., None]
            k = pyro.sample("k", dist.LogNormal(0.0, 1.0))
            k = k * (slopes * x).sum(-1).exp()
            lw.observe("y", dist.Normal(a * torch.exp(-k[..., None] * data.times), noise), data)

    def study(count):
        torch.manual_seed(0)
        clock, x = torch.linspace(0.1, 4, times), torch.randn(count, shared)
        a, k = torch.tensor([10.0, 0.5])[:, None, None] * (0.3 * torch.randn(2, count, 1)).exp()
        values = a * torch.exp(-k * (0.2 * x[:, :1]).exp() * clock) + 0.3 * torch.randn(
            count, times
        )
        return lw.Trajectories(clock, values[..., None]), x

    fit(model, *study(min(subjects, 30 + 2 * shared)))
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    converged = fit(model, *study(subjects)).converged
    rise = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024
    return [time.process_time() - start, rise, "yes" if converged else "no"]


def growth():
    def alone(size):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(cost, size)

    sizes = [(1000, 10, 1), (10_000, 10, 1), (1000, 100, 1), (1000, 10, 40), (1000, 10, 200)]
    rows = [[*x, *remembered("likelihood", f"cost {x}", partial(alone, x))] for x in sizes]
    header = ["Subjects", "Times", "Covariates", "CPU s", "Added MB", "Converged"]
    write_section("likelihood-growth", table(header, rows), "speed.md")


if __name__ == "__main__":
    run_parts(exact, coverage, streams, growth)
