"""Other projects' streams, and NONMEM's objective for them: ``python -m benchmarks.stream_suite``.

The likelihood at NONMEM's estimates is by importance sampling around each subject's mode, which
shares no code with ``fit``.
"""

import math
import re
import tempfile
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyro
import torch
from scipy.optimize import least_squares

from pyro_localw2.formats.formulas import Formulas, name_of, number, stacked
from pyro_localw2.formats.nonmem.reading import read_study

from .record import DATA, table, write_section


def final_estimates(path):
    """The last step's method, and its row of estimates by name; or None if it did not finish."""
    text = re.sub(r",(?!\d+\))", " ", path.read_text())
    title, *lines = text.split("TABLE NO.")[-1].splitlines() or [""]
    for cells in (x.split() for x in lines if x.split()[:1] == ["-1000000000"]):
        return title.split(":")[1].strip(), dict(
            zip(lines[0].split(), map(float, cells), strict=False)
        )


def sites_at(study, estimates):
    """The variances and partial correlations that give these THETAs, OMEGA and SIGMA."""
    parameters = study.design.records.parameters
    wanted = {
        parameters.known.get(re.sub(r"THETA(\d+)", r"THETA(\1)", k)): x
        for k, x in estimates.items()
    }
    direct = {x: wanted[x] for x in parameters.thetas if x in wanted}
    rest = [x for x in parameters.shared if x not in direct]
    wanted = {k: x for k, x in wanted.items() if k is not None and k.op != "constant"}
    formulas, target = Formulas(wanted), np.array([*wanted.values()])

    def values(free):
        bent = (
            math.tanh(x) if parameters.shared[k].low < 0 else math.exp(x)
            for k, x in zip(rest, free, strict=True)
        )
        return {k: number(x) for k, x in (direct | dict(zip(rest, bent, strict=True))).items()}

    def gaps(free):
        found = stacked(formulas(values(free))).numpy()
        return np.where(
            diagonal, np.log(abs(found) / abs(target + 1e-300) + 1e-300), 100 * (found - target)
        )

    names = {parameters.known.get(k): k for k in estimates}
    diagonal = np.array([bool(re.search(r"\((\d+),\1\)", names.get(k, ""))) for k in wanted])
    found = least_squares(gaps, np.zeros(len(rest)), xtol=1e-12).x if rest else []
    return {name_of(k): x for k, x in values(found).items()}


def log_marginal(study, values, draws=1000):
    """For each subject. The search starts from the best of some draws of the ETAs."""
    names, count = study.model.etas, len(study.data)

    def density(points):
        given = values | dict(zip(names, points.unbind(-1), strict=True))
        nodes = pyro.poutine.trace(pyro.condition(study.model, given)).get_trace(study.data).nodes
        own = [x for x in nodes.values() if x["type"] == "sample" and x["cond_indep_stack"]]
        return sum(x["fn"].log_prob(x["value"]) for x in own).nan_to_num(-1e30, -1e30, -1e30)

    size, mode = len(names), torch.zeros(count, len(names)).double()
    if not size:
        return density(mode)
    with torch.no_grad():
        starts = 0.2 * torch.randn(200, 1, size, generator=torch.manual_seed(1)).double()
        starts = torch.cat([mode[None], mode + starts])
        mode = starts[density(starts).argmax(0), torch.arange(count)]
    moves = 1e-4 * torch.eye(size + 1, size).double()[:, None]
    shares = 0.25 ** torch.arange(6).double()[:, None, None]
    for _ in range(40):
        points = (mode + moves).requires_grad_()
        (slopes,) = torch.autograd.grad(density(points).sum(), points)
        curvature = ((slopes[-1] - slopes[:-1]) / 1e-4).movedim(0, 1).nan_to_num()
        sizes, axes = torch.linalg.eigh((curvature + curvature.mT) / 2)
        root = axes / sizes.abs().clamp(min=0.1).sqrt()[:, None]
        step = (root @ root.mT @ slopes[-1].nan_to_num()[..., None])[..., 0]
        with torch.no_grad():
            trials = torch.cat([mode[None], mode + shares * step])
            heights, best = (found := density(trials)).max(0)
        mode = trials[best, torch.arange(count)]
        if (heights - found[0]).max() < 1e-3:
            break
    normal = torch.randn(draws // 2, count, size, generator=torch.manual_seed(0)).double()
    normal = torch.cat([normal, -normal]) * (1 + (torch.arange(draws) % 4 == 0))[:, None, None]
    squares = normal.square().sum(-1) / 2
    proposal = torch.logaddexp(math.log(0.75) - squares, math.log(0.25 / 2**size) - squares / 4)
    proposal = proposal - root.slogdet()[1] - size / 2 * math.log(2 * math.pi)
    with torch.no_grad():
        weights = density(mode + (root @ normal[..., None])[..., 0]) - proposal
    return weights.logsumexp(0) - math.log(draws)


def objective(study, estimates):
    values, classes = sites_at(study, estimates), len(study.sites.shares.outputs)
    each = [{"subpopulation": torch.full((len(study.data),), k)} for k in range(classes)] or [{}]
    total = torch.stack([log_marginal(study, values | x) for x in each]).logsumexp(0).sum()
    found = study.observations
    normal = found.labels.isin([k for k, x in found.channels.items() if x.loadings])
    return -2 * total.item() - (normal & found.limits.isna()).sum() * math.log(2 * math.pi)


def survey(folder):
    causes, gaps = Counter(), []
    for path in sorted(x for x in folder.rglob("*") if x.suffix in (".mod", ".ctl", ".nmctl")):
        try:
            study = read_study(path, False)
        except ValueError as error:
            found = re.match(r"(\$\w+), .*this record", str(error))
            causes[f"`{found[1]}`" if found else "Cannot be fitted as it stands"] += 1
            continue
        causes["Read"] += 1
        results = path.with_suffix(".ext")
        if study.data.values is not None and results.exists() and (run := final_estimates(results)):
            gaps.append((run[0], objective(study, run[1]) - [*run[1].values()][-1]))
            print(path.relative_to(folder), *gaps[-1], flush=True)
    return causes, gaps


def main():
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(DATA / "streams.zip") as archive:
        archive.extractall(folder)
        with warnings.catch_warnings(action="ignore"):
            causes, gaps = survey(Path(folder))
    write_section("streams", table([*causes], [causes.values()]), "formats.md")
    print(f"{sum(abs(x) <= 5 for _, x in gaps)} of {len(gaps)} objectives are within 5.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
