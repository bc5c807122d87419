"""Other projects' streams, beside NONMEM's objective: ``python -m benchmarks.stream_suite``."""

import math
import re
import tempfile
import warnings
import zipfile
from functools import partial
from pathlib import Path

import pyro
import torch

import pyro_localw2 as lw
from pyro_localw2.formats.nonmem.model import final_estimates

from .record import DATA, remembered, table, write_section

METHODS = {
    "Importance sampling": "Importance Sampling",
    "FOCE with interaction, or Laplace": "Conditional Estimation with Interaction|Laplac",
    "Iterative two stage": "Iterative Two Stage",
    "FO, or FOCE without interaction": "First Order",
}
"""Those whose objective approximates the marginal likelihood, as SAEM's and MCMC's do not."""


def approximation_error(fit, data, values, title):
    """NONMEM's approximation of -2 log L, by Wang 2007, less the exact one."""
    names, found = fit.model.etas, lw.individuals(fit, data, seed=0)
    point = torch.stack([found.modes[x].double() for x in names], -1)
    point = point if "Conditional" in title else 0 * point
    values = {name: torch.tensor(x, dtype=torch.float64) for name, x in values.items()}
    moves = 1e-3 * torch.eye(len(names)).double()[:, None]

    def given(etas):
        return values | dict(zip(names, etas.unbind(-1), strict=True))

    def cost(etas, sites):
        trace = pyro.poutine.trace(pyro.condition(fit.model, given(etas))).get_trace(data)
        own = [x for k, x in trace.nodes.items() if k.split(" at ")[0] in sites]
        return -sum(x["fn"].log_prob(x["value"]) for x in own)

    def slopes(function):
        return ((function(point + moves) - function(point - moves)) / 2e-3).movedim(0, 1)

    def curvature(sites):
        return slopes(lambda x: torch.autograd.grad(cost(x.requires_grad_(), sites).sum(), x)[0])

    def moment(name, etas):
        full = getattr(fit.model.predict(data, **given(etas)), name)
        return full.expand(*etas.shape[:-1], *data.mask.shape[1:]).where(data.mask, 1).flatten(-2)

    total = 2 * cost(point, [*names, "Y"]) - len(names) * math.log(2 * math.pi)
    if "Laplac" in title:
        information = curvature([*names, "Y"])
    else:
        mean, sd = (moment(x, point) for x in ("mean", "stddev"))
        shifts, stretches = (slopes(partial(moment, x)) / sd[:, None] for x in ("mean", "stddev"))
        information = curvature(names) + shifts @ shifts.mT
        information += 2 * stretches @ stretches.mT * ("Interaction" in title)
        if "Conditional" not in title:
            score = shifts @ ((data.values.flatten(1) - mean) / sd).nan_to_num()[..., None]
            total -= (score.mT @ torch.linalg.solve(information, score)).flatten()
    return float((total + information.logdet()).sum()) + 2 * fit.likelihood.value


def outcome(path):
    """Why the stream is refused; or its last method, and our OFV less NONMEM's at its estimates."""
    try:
        model, data = lw.formats.read_nonmem(path)
    except ValueError as error:
        return {"refused": str(error)}
    if model.planned or not (results := path.with_suffix(".ext")).exists():
        return {}
    title = results.read_text().split("TABLE NO.")[-1].partition("\n")[0]
    method = next((name for name, words in METHODS.items() if re.search(words, title)), None)
    try:
        theirs = final_estimates(results).get("OBJ")
        if not (method and theirs):
            return {"skipped": title[:60]}
        fit = lw.from_model(model, data, results)
    except ValueError as error:
        return {"skipped": str(error)}
    gap = left = fit.likelihood.ofv - theirs
    if abs(gap) > 5:
        left += approximation_error(fit, data, model.values_from(results), title)
    return {"method": method, "gap": gap, "left": left}


def main():
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(DATA / "streams.zip") as archive:
        archive.extractall(folder)
        paths = (x for x in Path(folder).rglob("*") if x.suffix in (".mod", ".ctl", ".nmctl"))
        with warnings.catch_warnings(action="ignore"):
            found = [
                remembered("stream_suite", str(x.relative_to(folder)), partial(outcome, x))
                for x in sorted(paths)
            ]
    rows = []
    for method in METHODS:
        gaps, left = ([x[k] for x in found if x.get("method") == method] for k in ("gap", "left"))
        left = [x for x, gap in zip(left, gaps, strict=True) if abs(gap) > 5]
        spans = [f"{min(x):.2f} to {max(x):.2f}" if x else "" for x in (gaps, left)]
        rows.append([method, len(gaps), spans[0], len(left), spans[1]])
    text = f"{sum('refused' not in x for x in found)} of {len(found)} are read.\n\n"
    header = ["NONMEM's last method", "Streams", "Our OFV less NONMEM's", "Gaps over 5"]
    header.append("Those gaps, by NONMEM's approximation")
    write_section("streams", text + table(header, rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
