"""Control streams, beside NONMEM's results and models by hand: ``python -m benchmarks.streams``."""

import tempfile
import warnings

import numpy as np
import torch

import pyro_localw2 as lw

from .record import remembered, write_section
from .stream_models import VARIANTS, by_hand, generate, infants

NAMES = ["POP_CL", "POP_VC", "COVAPGR", "IIV_CL", "IIV_VC", "SIGMA"]
COLUMNS = ["THETA1", "THETA2", "THETA3", "OMEGA(1,1)", "OMEGA(2,2)", "SIGMA(1,1)"]


def largest_error(path, variant, subjects):
    """Relative, over means and SDs, at random ETAs and with every parameter off its start."""
    model, data = lw.formats.read_nonmem(path)
    rng = np.random.default_rng(0)
    shared = {k: x * rng.uniform(0.7, 0.95) for k, x in model.parameters().items()}
    etas = {name: 0.3 * rng.normal(size=subjects) for name in model.etas}
    found, errors = model.predict(data[:subjects], **shared, **etas), []
    for i, rows in enumerate(infants()[:subjects]):
        expected = by_hand(variant, shared | {k: x[i] for k, x in etas.items()}, rows)
        ours = [x[i][data.mask[i]].numpy() for x in (found.loc, found.scale)]
        errors.append(np.abs(np.divide(ours, expected) - 1).max())
    return float(np.max(errors))


def variants():
    def measure(variant):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            return largest_error(generate(variant, folder), variant, 59)

    errors = [remembered("streams", k, lambda x=x: measure(x)) for k, x in VARIANTS.items()]
    text = f"Over {len(errors)} such streams, the largest relative error is {max(errors):.0e}."
    write_section("variants", text)


if __name__ == "__main__":
    torch.set_num_threads(1)
    variants()
