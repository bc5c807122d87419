"""Other projects' streams, beside NONMEM's objective: ``python -m benchmarks.stream_suite``."""

import re
import tempfile
import warnings
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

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
        ours = lw.from_model(model, data, results).likelihood.ofv
    except ValueError as error:
        return {"skipped": str(error)}
    return {"method": method, "gap": ours - theirs, "ofv": ours}


def main():
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(DATA / "streams.zip") as archive:
        archive.extractall(folder)
        paths = (x for x in Path(folder).rglob("*") if x.suffix in (".mod", ".ctl", ".nmctl"))
        with warnings.catch_warnings(action="ignore"):
            found = [
                remembered("stream_suite", str(x.relative_to(folder)), partial(outcome, x))
                for x in sorted(paths)
            ]
    refused = Counter(x["refused"].split()[0].strip(",") for x in found if "refused" in x)
    print(refused)
    rows = []
    for method in METHODS:
        gaps = [x["gap"] for x in found if x.get("method") == method]
        span = f"{min(gaps):.1f} to {max(gaps):.1f}"
        rows.append([method, len(gaps), sum(abs(x) <= 5 for x in gaps), span])
    text = f"{len(found) - refused.total()} of {len(found)} are read.\n\n"
    header = ["NONMEM's last method", "Streams", "Within 5", "Our OFV less NONMEM's"]
    write_section("streams", text + table(header, rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
