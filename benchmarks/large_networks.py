"""Stiff networks of 500 species, beside libroadrunner: ``python -m benchmarks.large_networks``."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import libsbml
import numpy as np

import pyro_localw2 as lw

from .record import table, write_section

TIMES = np.linspace(0, 100, 21)


def network(path, size, reach):
    """Conversions and bindings within ``reach`` places, both ways, at rates of 0.01 to 10,000."""
    rng, document = np.random.default_rng(0), libsbml.SBMLDocument(2, 4)
    model = document.createModel()
    cell = model.createCompartment()
    cell.setId("cell"), cell.setSize(1)
    for i in range(size):
        species = model.createSpecies()
        (
            species.setId(f"S{i}"),
            species.setCompartment("cell"),
            species.setInitialAmount(rng.random()),
        )
    for i in range(2 * size):
        others = (i // 2 + 1 + rng.choice(reach, 2, replace=False)) % size
        sides = [f"S{x}" for x in (i // 2, *others[: i % 2])], [f"S{others[1]}"]
        reaction = model.createReaction()
        reaction.setId(f"r{i}")
        for names, add in zip(
            sides, (reaction.createReactant, reaction.createProduct), strict=True
        ):
            for name in names:
                add().setSpecies(name)
        terms = ("*".join([f"{10 ** rng.uniform(-2, 4):.3g}", *x]) for x in sides)
        reaction.createKineticLaw().setMath(libsbml.parseL3Formula(" - ".join(terms)))
    libsbml.writeSBMLToFile(document, str(path))
    return path


def ours(path, **tolerances):
    system = lw.formats.read_sbml(path, **tolerances)
    return lambda: np.stack([*map(system.solve(TIMES).get, ["S0", "S100", "S200"])], 1)


def theirs(path, tolerance=None):
    import roadrunner

    runner = roadrunner.RoadRunner(str(path))
    if tolerance:
        runner.integrator.relative_tolerance = tolerance
        runner.integrator.absolute_tolerance = tolerance * 1e-4

    def solve():
        runner.reset()
        return np.array(runner.simulate(times=TIMES, selections=["S0", "S100", "S200"]))

    return solve


SOLVERS = {"`read_sbml`": ours, "`rtol=1e-4`": partial(ours, rtol=1e-4), "libroadrunner": theirs}


def measure(load, path):
    """CPU seconds from the file to a first solution, and for another; and that solution."""
    start = time.process_time()
    (solve := load(path))()
    middle, found = time.process_time(), solve()
    return middle - start, time.process_time() - middle, found


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYRO_LOCALW2_CACHE"] = folder
        lw.formats.read_sbml(network(Path(folder, "small.xml"), 30, 5)).solve(TIMES)
        for name, reach in {"Neighbours react": 8, "Any species react": 499}.items():
            path = network(Path(folder, f"{reach}.xml"), 500, reach)
            exact = theirs(path, 1e-10)()
            for solver, load in SOLVERS.items():
                *seconds, found = measure(load, path)
                error = (np.abs(found - exact) / exact.max(0)).max()
                rows.append([name, solver, *seconds, f"{error:.0e}"])
    header = ["Network", "Solver", "CPU s from the file", "CPU s again", "Error"]
    write_section("large-networks", table(header, rows), "speed.md")


if __name__ == "__main__":
    main()
