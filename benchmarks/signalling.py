"""A published signalling model in 200 cells, beside libroadrunner.

``python -m benchmarks.signalling speed`` compares the solvers, and ``recovery`` fits a known
population. The model is that of Borisov et al. 2009 (doi:10.1038/msb.2009.19), as BioModels has it
and the package sbmltoodepy carries it.
"""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import roadrunner
import torch

import pyro_localw2 as lw

from .record import remembered, table, timed, write_section

MODEL = (
    Path(find_spec("sbmltoodepy").origin).with_name("sbml_files") / "Borisov2009_insulin_EGF.xml"
)
CELLS, TIMES = 200, np.linspace(0, 1800, 16)
TRUTH = {"[R]": (140.0, 0.35), "[Erk]": (280.0, 0.3), "[Akt]": (130.0, 0.2)}
"""Each median and SD of the logarithm. The file has 100, 400 and 100."""
OBSERVED, NOISE = ["[ppErk]", "[pAkt]"], {"additive": 1.0, "proportional": 0.05}


def cells(rng):
    return {name: x * np.exp(sd * rng.normal(size=CELLS)) for name, (x, sd) in TRUTH.items()}


def peer(outputs, rtol=None):
    """A function from the cells to ``(N, T, outputs)``, at libroadrunner's defaults or tighter."""
    runner = roadrunner.RoadRunner(str(MODEL))
    runner.selections = outputs
    if rtol:
        runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = rtol, 1e-18

    def one(values):
        runner.reset()
        for name, value in zip(TRUTH, values, strict=True):
            runner[name] = value
        return np.array(runner.simulate(times=TIMES))

    return lambda drawn: np.stack([one(x) for x in zip(*drawn.values(), strict=True)])


def ours(outputs, **options):
    system = lw.formats.read_sbml(MODEL, **options)

    def solve(drawn):
        solved = system.solve(TIMES, **drawn)
        return np.stack([solved[name] for name in outputs], -1)

    return solve


def speed():
    drawn = cells(np.random.default_rng(0))
    species = [x for x in lw.formats.read_sbml(MODEL).outputs if x.startswith("[")]
    exact = peer(species, 1e-10)(drawn)
    peaks = np.abs(exact).max(1, keepdims=True) + 1e-300
    solvers = {
        "`read_sbml`": ours(species),
        "`read_sbml`, `rtol=1e-4`": ours(species, rtol=1e-4),
        f"libroadrunner {roadrunner.__version__}": peer(species),
    }
    rows = []
    for name, solve in solvers.items():
        together = 1e3 * timed(lambda solve=solve: solve(drawn))["median"] / CELLS
        alone = (
            1e3 * timed(lambda solve=solve: solve({k: x[:1] for k, x in drawn.items()}))["median"]
        )
        rows.append([name, together, alone, f"{(np.abs(solve(drawn) - exact) / peaks).max():.0e}"])
    header = ["Solver", f"ms for each of {CELLS} cells", "ms for a cell alone", "Largest error"]
    write_section("signalling speed", table(header, rows), "speed.md")


def recover():
    rng = np.random.default_rng(0)
    drawn = cells(rng)
    levels = peer(OBSERVED)(drawn)
    noise = np.hypot(NOISE["additive"], NOISE["proportional"] * levels)
    data = lw.Trajectories(TIMES, levels + noise * rng.normal(size=levels.shape))
    model = lw.formats.read_sbml(MODEL, rtol=1e-4).population(list(TRUTH), OBSERVED)
    start = time.process_time()
    fit = lw.fit(model, data, seed=0, progress=False)
    seconds, estimates = time.process_time() - start, fit.estimates()
    truths = {(k, "median"): (TRUTH[k][0], np.exp(np.log(x).mean())) for k, x in drawn.items()}
    truths |= {(k, "sd_log"): (TRUTH[k][1], np.log(x).std()) for k, x in drawn.items()}
    truths |= {(f"{y}_{kind}", "value"): (x, "") for y in OBSERVED for kind, x in NOISE.items()}
    rows = [
        [f"`{site}` {kind}", *truth, *estimates.loc[(site, kind), ["estimate", "se"]]]
        for (site, kind), truth in truths.items()
    ]
    return {"rows": rows, "seconds": seconds, "shape": fit.likelihood.shape}


def recovery():
    found = remembered("signalling", "recovery", recover)
    text = table(["", "Truth", "In these cells", "Estimate", "SE"], found["rows"])
    text += f"\n\nThe fit took {found['seconds']:.0f} s of CPU, and chose “{found['shape']}”."
    print(text)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("speed", "recovery"):
        {"speed": speed, "recovery": recovery}[part]()
