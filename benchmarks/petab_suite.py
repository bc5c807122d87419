"""PEtab's test cases, and Boehm et al.'s problem: ``python -m benchmarks.petab_suite``."""

import tempfile
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pyro
import torch
import yaml
from torch.distributions import biject_to

import pyro_localw2 as lw

from .record import DATA, table, write_section

CASES = DATA / "petab_cases.zip"


def log_likelihood(model, data, **values):
    """At these values, and at the medians of the other sites' priors."""
    for name, site in pyro.poutine.trace(model).get_trace(data).iter_stochastic_nodes():
        if name not in (*values, "subjects"):
            base = getattr(site["fn"], "base_dist", site["fn"])
            values[name] = biject_to(site["fn"].support)(base.loc)
    values = {name: torch.as_tensor(x, dtype=torch.float64) for name, x in values.items()}
    trace = pyro.poutine.trace(pyro.condition(model, values)).get_trace(data)
    return trace.log_prob_sum(lambda name, _: name.endswith("measurements"))


def error(folder):
    """Of the log-likelihood at the nominal values."""
    solution = next(folder.glob("*_solution.yaml"))
    with warnings.catch_warnings(action="ignore"):
        found = log_likelihood(*lw.formats.read_petab(str(solution).replace("_solution", "")))
    return abs(found.item() - yaml.safe_load(solution.read_text())["llh"])


def from_bounds_alone(folder, seed):
    path = next(folder.glob("parameters_*.tsv"))
    rows = pd.read_csv(path, sep="\t")
    rows.assign(nominalValue=rows.nominalValue.mask(rows.estimate == 1)).to_csv(
        path, sep="\t", index=False
    )
    return lw.fit(*lw.formats.read_petab(next(folder.glob("*.yaml"))), seed=seed, progress=False)


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(CASES) as archive:
        archive.extractall(folder)
        for version in (1, 2):
            errors = [error(case) for case in sorted(Path(folder).glob(f"v{version}/*"))]
            right = Counter(x < 1e-3 for x in errors)[True]
            rows.append([f"PEtab {version}", len(errors), right, f"{max(errors):.0e}"])
        reached = from_bounds_alone(Path(folder, "boehm"), 0).likelihood.value
    text = table(["Cases", "Number", "Right to 0.001", "Largest error"], rows)
    text += f"\n\nFrom its bounds alone, the fit of Boehm et al. 2014 reaches {reached:.3f}. "
    text += "Its best known value is -138.222."
    write_section("petab", text)


if __name__ == "__main__":
    main()
