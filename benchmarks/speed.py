"""Time whole fits beside their peers, on an idle machine: ``python -m benchmarks.speed``.

It runs the transport and solver benchmarks too. Each measurement has a process and one thread to
itself, and is kept in ``benchmarks/results/speed``; delete that folder to measure again.
"""

import argparse
import compileall
import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import psutil
import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw
from pyro_localw2 import problems
from pyro_localw2.problems.predator_prey import rates

from . import nlmixr2, study_models
from .record import DATA, ROOT, remembered, table, timed, write_section

PAGE = "speed.md"
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
STEPS = {(20_000, 20): (2000, 20), (2000, 200): (2000, 20)}
RELEASE = "c3ca671"
TIMINGS = ["First (s)", "Warm (s)", "Range", "Time / ours", "Peak MB"]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def lotka_volterra_fit(repeats=5):
    problem, fits = problems.lotka_volterra(), []
    data, own = problem.generate(0)
    found = timed(
        lambda: fits.append(lw.fit(problem.model, data, seed=len(fits), progress=False)), repeats
    )
    errors = [lw.scaled_error(own["c"], x.sample(20_000, seed=0)["c"]) for x in fits]
    return found | {"error": statistics.fmean(errors)}


def readme_loop():
    """The README's own lines, up to its ``SVI`` loop."""
    code = (ROOT / "README.md").read_text("utf-8").split("```python")[1].split("```")[0]
    setup, rest = code.split("\nsvi = ")
    exec(setup, names := {})
    loop = "pyro.clear_param_store()\nsvi = " + rest.split("\n\n")[0]
    return timed(lambda: exec(loop, names), 3)


def published_step():
    """One step as published: torchdiffeq at its defaults and a loop over ``ot.emd2``."""
    import ot
    from torchdiffeq import odeint

    problem = problems.lotka_volterra()
    data, _ = problem.generate(0)
    guide = problem.published.arguments(problem.model)["guide"]
    guide(data)
    near = [row.nonzero()[:, 0] for row in torch.cdist(data.initial, data.initial) <= 0.4]
    optimiser = torch.optim.Adam(guide.parameters(), 1e-3, weight_decay=0.01)

    def step():
        c = guide(data)["c"]
        states = odeint(lambda t, x: torch.stack(rates(t, x, c)), data.initial.T, data.times)
        total = 0.0
        for observed, simulated in zip(data.values.unbind(1)[1:], states.mT[1:], strict=True):
            for rows in near:
                mass = torch.full((len(rows),), 1 / len(rows))
                total = total + ot.emd2(mass, mass, ot.dist(observed[rows], simulated[rows]))
        (total / 16_000).backward()
        optimiser.step()

    return timed(step, 1)


def study_fit(name, repeats):
    model, data = getattr(study_models, name), getattr(study_models, f"{name}_data")()
    return timed(lambda: lw.fit(model, data, seed=0, progress=False), repeats)


def refits(count):
    """The seconds of 200 refits, from those of so many, and of a fit."""
    model, data = study_models.phenobarbital, study_models.phenobarbital_data()
    one, fit = study_fit("phenobarbital", 1), lw.fit(model, data, seed=0, progress=False)
    many = timed(lambda: lw.bootstrap(fit, data, count, seed=0, progress=False), 0)
    return {"seconds": 200 / count * many["first"], "fit": one["median"]}


def on_threads(stage):
    """How many times as fast a whole fit is on two threads as on one."""
    problem, data = noisy_study(*((8000, 20) if stage == "transport" else (2000, 20)))
    options = {"steps": 25, "refine": False} if stage == "transport" else {}

    def seconds(threads, data):
        torch.set_num_threads(threads)
        return timed(lambda: lw.fit(problem.model, data, seed=0, progress=False, **options), 0)

    seconds(1, data[:100])
    return {"ratio": seconds(1, data)["first"] / seconds(2, data)["first"]}


def minibatch_step():
    problem, data = noisy_study(20_000, 20)

    def seconds(steps):
        options = {"seed": 0, "progress": False, "steps": steps, "refine": False}
        return timed(lambda: lw.fit(problem.model, data, **options), 0)["first"]

    seconds(1)
    return {"seconds": (seconds(70) - seconds(10)) / 60}


def oral_elbo():
    data = study_models.oral_data()
    return timed(lambda: lw.baselines.fit_bayesian(study_models.oral, data, seed=0), 1)


def noisy_study(subjects, times):
    """Lotka-Volterra with noise, simulated in parts so that the data alone fills the memory."""
    problem = problems.lotka_volterra(noise=0.05)
    grid, initial = torch.linspace(0.4, 8, times), 1 + torch.rand(subjects, 2)
    own, values = problem.population(subjects)["c"], torch.empty(subjects, times, 2)
    for start in range(0, subjects, 50_000):
        part = slice(start, start + 50_000)
        states = lw.solve_ode(rates, initial[part], grid, args=(own[part],))
        values[part] = dist.Normal(states, 0.05).sample()
    return problem, lw.Trajectories(grid, values, initial=initial)


def one_step(subjects, times):
    """Seconds and megabytes of a step on all subjects, beyond those of a fit to a few."""

    def steps(subjects, times):
        problem, data = noisy_study(subjects, times)
        optimiser = pyro.optim.Adam({"lr": 0.02})
        svi = pyro.infer.SVI(problem.model, lw.AutoSNN(problem.model), optimiser, lw.LocalW2Loss())
        return timed(lambda: svi.step(data), 7)

    steps(20, 5)
    before = peak_megabytes()
    return steps(subjects, times) | {"extra": peak_megabytes() - before}


def endurance():
    """Resident megabytes after 1,000 and after 10,000 steps of ``SVI``."""
    problem, data = noisy_study(50, 10)
    optimiser, found = pyro.optim.Adam({"lr": 0.01}), {}
    svi = pyro.infer.SVI(problem.model, lw.AutoSNN(problem.model), optimiser, lw.LocalW2Loss())
    for step in range(1, 10_001):
        svi.step(data)
        if step in (1000, 10_000):
            found[str(step)] = psutil.Process().memory_info().rss / 2**20
    return found


def million():
    problem, data = noisy_study(1_000_000, 20)
    start = time.perf_counter()
    result = lw.fit(problem.model, data, seed=0, progress=False)
    seconds = time.perf_counter() - start
    exact = 2 + 2 * (torch.arange(200_000) + 0.5) / 200_000
    floors = [lw.scaled_error(exact, problem.truth(10_000, seed)["c"]) for seed in range(21)]
    error = lw.scaled_error(exact, result.sample(1_000_000, seed=0)["c"])
    return {"seconds": seconds, "error": error, "floor": sorted(floors)[10]}


def alone(measure, *args, label="", folder=ROOT, **variables):
    """The measurement from a fresh process, with that process's seconds and peak memory."""

    def run():
        request = json.dumps([measure.__name__, *args])
        command, start = [sys.executable, "-m", __spec__.name, "--measure", request], time.time()
        result = json.loads(
            subprocess.check_output(command, env=ONE_THREAD | variables, cwd=folder)
        )
        return result | {"process": time.time() - start}

    return remembered("speed", f"{measure.__name__}{args}{label}", run)


def timings(result, ours):
    spread = f"{result['min']:.3g} to {result['max']:.3g}"
    spread = "one timed" if result["min"] == result["max"] else spread
    ratio = result["median"] / ours["median"]
    return result["first"], result["median"], spread, ratio, result["memory"]


def fits():
    ours, step = alone(lotka_volterra_fit), alone(published_step)
    recipe = step | {key: 500 * step[key] for key in ("first", "median", "min", "max")}
    rows = [
        ["`fit`", *timings(ours, ours)],
        ["The published recipe: 500 times its step", *timings(recipe, ours)],
    ]
    write_section("fit", table(["Lotka-Volterra", *TIMINGS], rows), PAGE)


def oral():
    if not DATA.is_dir():
        print("oral_1cpt is skipped: the real data sets are absent.")
        return
    ours = alone(study_fit, "oral", 5) | {"process": alone(study_fit, "oral", 0)["process"]}
    results = {"`fit`": ours, "Pyro's hierarchical ELBO": alone(oral_elbo) | {"process": ""}}
    for method, warm in (("focei", 3), ("saem", 0)) if nlmixr2.rscript() else ():
        peer = remembered("speed", method, partial(nlmixr2.run, "oral", method, warm))
        results[f"nlmixr2 {peer['version']}, {method.upper()}"] = peer
    rows = [[name, *timings(x, ours), x["process"]] for name, x in results.items()]
    text = table(["`oral_1cpt`, as ODEs", *TIMINGS, "Whole process (s)"], rows)
    write_section("oral-speed", text if nlmixr2.rscript() else f"{text}\n\n{nlmixr2.MISSING}", PAGE)


def studies():
    if not DATA.is_dir():
        print("The real studies are skipped: their data sets are absent.")
        return
    rows = []
    for name in ("theophylline", "phenobarbital", "tumour", "warfarin", "remifentanil"):
        ours, theirs = alone(study_fit, name, 3), ""
        if name in ("warfarin", "remifentanil") and nlmixr2.rscript():
            peer = remembered("speed", f"{name} focei", partial(nlmixr2.run, name, "focei"))
            theirs = peer["first"]
        rows.append([name, ours["first"], ours["median"], theirs])
    header = ["", *TIMINGS[:2], "nlmixr2's FOCEi (s)"]
    write_section("studies-speed", table(header, rows), PAGE)


def progress(label, folder, cache):
    """One version's column. Its first process has empty caches, and fills them for the rest."""
    places = {"NUMBA_CACHE_DIR": cache, "PYRO_LOCALW2_CACHE": cache}
    run = partial(alone, label=label, folder=folder, **places)
    cold, later = (run(study_fit, "oral", 0, label=label + x) for x in (" cold", " later"))
    fit, many = run(lotka_volterra_fit, 3), run(refits, 40)
    large, small = (run(one_step, count, 80)["median"] for count in (20_000, 2000))
    two = partial(run, on_threads, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2")
    warm = {
        name: run(study_fit, name, 3)["median"] for name in ("phenobarbital", "oral", "warfarin")
    }
    return {f"A warm fit of the {name} study (s)": x for name, x in warm.items()} | {
        "The noise-free Lotka-Volterra fit (s)": fit["median"],
        "Its sample error, over 4 seeds": fit["error"],
        "The README's 300 steps of `SVI` (s)": run(readme_loop)["median"],
        "A whole process that fits `oral_1cpt` (s)": later["process"],
        "The same with empty caches (s)": cold["process"],
        "A step on 2,000 subjects at 80 times (s)": small,
        "One on 20,000, over that": large / small,
        "A step on a minibatch, as for a million subjects (s)": run(minibatch_step)["seconds"],
        "Two threads' gain: 25 steps on 8,000 subjects": two("transport")["ratio"],
        "The same: a likelihood fit of 2,000": two("likelihood")["ratio"],
        "200 refits of phenobarbital, from 40 (s)": many["seconds"],
        "The same, in fits": many["seconds"] / many["fit"],
    }


def release():
    if not DATA.is_dir():
        print("The last release is skipped: the real data sets are absent.")
        return
    with tempfile.TemporaryDirectory() as name:
        archive = (old := Path(name)) / "code.tar"
        command = ["git", "archive", f"--output={archive}", RELEASE, "pyro_localw2"]
        subprocess.run(command, cwd=ROOT, check=True)
        shutil.unpack_archive(archive, old)
        (old / "benchmarks").symlink_to(ROOT / "benchmarks")
        for folder in (old, ROOT):  # as pip would
            compileall.compile_dir(folder / "pyro_localw2", quiet=1)
        now, then = progress("now", ROOT, f"{name}/now"), progress("then", old, f"{name}/then")
    rows = [(label, then[label], x) for label, x in now.items()]
    write_section("release", table(["", f"`{RELEASE}`", "Now"], rows), PAGE)


def scale():
    def importing():
        seconds = {"pyro": math.inf, "pyro_localw2": math.inf}
        for name in [*seconds] * 5:
            command = [sys.executable, "-c", f"import {name}"]
            taken = timed(lambda command=command: subprocess.run(command, check=True), 0)
            seconds[name] = min(seconds[name], taken["first"])
        return seconds["pyro_localw2"] / seconds["pyro"]

    ratio = remembered("speed", "import", importing)
    rows = [("`import pyro_localw2` over `import pyro`, best of 5", ratio)]
    for sizes, smaller in STEPS.items():
        grown, base = alone(one_step, *sizes), alone(one_step, *smaller)
        label = "A step on {:,} subjects at {} times, over {:,} at {}".format(*sizes, *smaller)
        ratios = (f"{grown[key] / base[key]:.1f}" for key in ("median", "extra"))
        rows.append((f"{label}: time; added memory", "; ".join(ratios)))
    long = alone(endurance)
    rows.append(("MB gained from step 1,000 to step 10,000", long["10000"] - long["1000"]))
    write_section("scale", table(["", "Measured"], rows), PAGE)


def largest():
    found = alone(million)
    text = (
        "A million subjects at 20 times take {seconds:.0f} s, and {memory:,.0f} MB at most. The "
        "scaled error is {error:.2g}, where the true values of 10,000 subjects have {floor:.2g}."
    )
    write_section("million", text.format(**found), PAGE)


def kernels():
    for name in ("transport", "solver"):
        command = [sys.executable, "-m", f"{__package__}.{name}"]
        remembered(
            "speed", name, lambda command=command: subprocess.run(command, check=True).returncode
        )


PARTS = {part.__name__: part for part in (oral, studies, fits, release, scale, largest, kernels)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        name, *args = json.loads(options.measure)
        print(json.dumps(globals()[name](*args) | {"memory": peak_megabytes()}))
        return
    for name in options.only:
        PARTS[name]()


if __name__ == "__main__":
    main()
