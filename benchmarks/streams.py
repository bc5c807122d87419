"""Control streams, beside NONMEM's results and models by hand: ``python -m benchmarks.streams``."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

import pyro_localw2 as lw

from .record import remembered, table, write_section
from .stream_models import EXAMPLES, VARIANTS, by_hand, generate, infants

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


def exact_ofv(values):
    """Phenobarbital's, from the closed form and a fine grid of the two ETAs."""
    cl, v, theta, *variances, sigma = values
    z = np.linspace(-5, 5, 81)
    log_weight = -(z[:, None] ** 2 + z**2).ravel() / 2 + np.log((z[1] - z[0]) ** 2 / (2 * np.pi))
    on_cl, on_v = (x.reshape(-1, 1) for x in np.meshgrid(*(np.exp(x**0.5 * z) for x in variances)))
    total = 0.0
    for rows in infants():
        doses, samples = rows[rows["AMT"] > 0], rows[rows["AMT"] == 0]
        volume = v * rows["WGT"].iloc[0] * (1 + theta * (rows["APGR"].iloc[0] < 5)) * on_v
        k = cl * rows["WGT"].iloc[0] * on_cl / volume
        waits = samples["TIME"].to_numpy() - doses["TIME"].to_numpy()[:, None]
        level = sum(
            a * (w > 0) * np.exp(-k * w.clip(0)) for a, w in zip(doses["AMT"], waits, strict=True)
        )
        level = level / volume
        terms = (samples["DV"].to_numpy() / level - 1) ** 2 / sigma + np.log(sigma * level**2)
        total -= 2 * logsumexp(log_weight - terms.sum(1) / 2)
    return total


def fitted(path):
    model, data = lw.formats.read_nonmem(path)
    fit = lw.fit(model, data, seed=0, progress=False)
    errors = fit.estimates().xs("value", level="statistic")["se"]
    found = {"values": model.parameters(fit).to_dict(), "se": errors.to_dict()}
    return found | {"ofv": fit.likelihood.ofv}


def written(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "run.mod")).write_text(text)
        return fitted(path)


def phenobarbital():
    run = pd.read_csv(EXAMPLES / "pheno.ext", sep=r"\s+", skiprows=1, index_col=0)
    final, errors = (run.loc[x] for x in (-1_000_000_000, -1_000_000_001))
    text = (EXAMPLES / "pheno.mod").read_text().replace("pheno.dta", f"'{EXAMPLES}/pheno.dta'")
    for old, new in {"0.00469307": 0.02, "1.00916": 3, "0.0309626": 0.3, "0.031128": 0.3}.items():
        text = text.replace(old, str(new))
    ours = remembered("streams", "pheno", lambda: fitted(EXAMPLES / "pheno.mod"))
    far = remembered("streams", "pheno far", lambda: written(text.replace("0.0130865", "0.1")))

    def maximum():
        found = minimize(lambda x: exact_ofv(np.exp(x)), np.log(final[COLUMNS]), tol=1e-2)
        return [*np.exp(found.x), found.fun]

    *exact, least = remembered("streams", "pheno exact", maximum)
    rows = [
        [
            name,
            f"{final[y]:.4g} ± {errors[y]:.2g}",
            f"{ours['values'][name]:.4g} ± {ours['se'][name]:.2g}",
            f"{far['values'][name]:.4g}",
            f"{best:.4g}",
        ]
        for name, y, best in zip(NAMES, COLUMNS, exact, strict=True)
    ]
    rows.append(["OFV", *(f"{x:.2f}" for x in (final["OBJ"], ours["ofv"], far["ofv"], least))])
    header = ["", "NONMEM, FOCEI", "`read_nonmem`", "From far initial estimates", "By quadrature"]
    write_section("phenobarbital", table(header, rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    variants()
    phenobarbital()
