"""Real studies, fitted with the default settings, beside their references.

    python -m benchmarks.studies [STUDY ...]

The references are those listed with the data sets. Warfarin's is computed here if nlmixr2 is found.
"""

import argparse
import statistics
import warnings

import numpy as np
import pandas as pd
import torch

import pyro_localw2 as lw

from . import nlmixr2
from . import study_models as models
from .record import DATA, remembered, table, write_section

TUMOUR = {"alpha": 0.586, "sd_log alpha": 0.198, "beta": 0.0735, "sd_log beta": 0.256}
TUMOUR |= {"correlation": 0.985, "noise": 0.181}
ORAL = {"cl": 4.014, "sd_log cl": 0.254, "v": 66.2, "sd_log v": 0.274, "ka": 0.974}
ORAL |= {"sd_log ka": 0.322, "noise": 0.199}
PHENOBARBITAL = {"cl": 0.004696, "sd_log cl": 0.171, "v": 0.984, "sd_log v": 0.167}
PHENOBARBITAL |= {"theta": 0.159, "noise": 0.115}
THEOPHYLLINE = {"ka": 1.59, "sd_log ka": 0.64, "cl": 2.74, "sd_log cl": 0.27, "v": 31.7}
THEOPHYLLINE |= {"sd_log v": 0.13, "noise": 0.70}
VIRKLER = {"mean m": 3.07, "sd m": 0.21, "mean log_c": -27.3, "sd log_c": 1.25}
VIRKLER |= {"correlation": -0.999}
EGFP = {"production": 275.0, "sd_log production": 0.81, "onset": 1.07, "sd_log onset": 0.47}
EGFP |= {"offset": 7.8}
EGFP_FITS = {
    "": "AutoSNN",
    "gaussian ": "log-normal",
    "same noise ": "log-normal, at AutoSNN's noise",
}


def fitted(model, data, seed, **options):
    return lw.fit(model, data, seed=seed, progress=False, **options)


def estimates(fit, pair=None):
    """Medians by site, and the other statistics by ``"statistic site"``."""
    summary = fit.summary()
    found = summary["median"].to_dict()
    for statistic in ("mean", "sd", "sd_log"):
        found |= {f"{statistic} {k}": x for k, x in summary[statistic].dropna().items()}
    if pair:
        found["correlation"] = fit.correlation().loc[pair]
    return found | {"steps": len(fit.losses), "converged": fit.converged}


def tumour(seed):
    return estimates(fitted(models.tumour, models.tumour_data(), seed), ("alpha", "beta"))


def tumour_mistyped(seed):
    data = models.tumour_data()
    values = data.values.clone()
    values[0, 2] *= 1000
    return estimates(fitted(models.tumour, data.replace(values=values), seed), ("alpha", "beta"))


def oral(seed):
    return estimates(fitted(models.oral, models.oral_data(), seed))


def phenobarbital(seed):
    data = models.phenobarbital_data()
    fit = fitted(models.phenobarbital, data, seed)
    draws = lw.individuals(fit, data, seed=seed).draws
    etas = pd.read_csv(DATA / "phenobarbital.phi", sep=r"\s+", skiprows=1, index_col="ID")
    found = estimates(fit)
    for name, eta in (("cl", "ETA(1)"), ("v", "ETA(2)")):
        own = draws[name].log().mean(0)
        found[f"individual {name}"] = np.corrcoef(own, etas.loc[data.ids, eta])[0, 1]
    return found


def theophylline(seed):
    data = models.theophylline_data()
    fit = fitted(models.theophylline, data, seed)
    folds = lw.cross_validate(fit, data, 4, seed=seed, progress=False)
    checks = [
        lw.predictive_check(each, data[folds.fold == index], 1000, seed=seed)
        for index, each in enumerate(folds.fits)
    ]
    inside = pd.concat([check.points["inside"] for check in checks])
    return estimates(fit) | {"held-out coverage": inside.mean()}


def virkler(seed):
    return _crack(models.virkler, seed)


def virkler_centred(seed):
    return _crack(models.virkler_centred, seed)


def _crack(model, seed):
    fit = fitted(model, models.virkler_data(), seed)
    draws = fit.sample(20_000, seed=0)
    return estimates(fit) | {"correlation": np.corrcoef(draws["m"], draws["log_c"])[0, 1]}


def warfarin(seed):
    return estimates(fitted(models.warfarin, models.warfarin_data(), seed))


def egfp(seed):
    """Fit every other cell with each guide, and score all on the same held-out cells.

    The score is sensitive to the noise, so the log-normal also gets a try at the network's.
    """
    data, found, scores = models.egfp_data(), {}, []
    held = data[1::2]
    for prefix in EGFP_FITS:
        guide = (lw.AutoGaussianPopulation if prefix else lw.AutoSNN)(models.egfp)
        fixed = {"noise": found["noise"]} if prefix == "same noise " else {}
        fit = fitted(models.egfp, data[::2], seed, guide=guide, kwargs=fixed)
        scores.append(lw.individuals(fit, held, draws=64, seed=seed).log_likelihood)
        check = lw.goodness_of_fit(fit, held, 5, seed=seed)
        own = (
            fixed
            | estimates(fit)
            | {
                "held-out log-likelihood per cell": float(scores[-1].mean()),
                "held-out loss over its null mean": check.loss / float(check.null.mean()),
                "held-out coverage": lw.predictive_check(fit, held, 50, seed=seed).coverage,
            }
        )
        found |= {prefix + name: value for name, value in own.items()}
    gain = scores[0] - max(scores[1:], key=torch.mean)
    return found | {"gain": float(gain.mean()), "its error": float(gain.std() / len(gain) ** 0.5)}


def column(measure, seeds, names, prefix=""):
    """The median over seeds, with the range where there are several."""
    runs = [
        remembered("studies", f"{measure.__name__}_{seed}", lambda seed=seed: measure(seed))
        for seed in range(seeds)
    ]
    cells = []
    for name in names:
        values = [run[prefix + name] for run in runs]
        span = f" ({min(values):.4g} to {max(values):.4g})" if seeds > 1 else ""
        cells.append(f"{statistics.median(values):.4g}{span}")
    return cells


def beside(title, source, reference, seeds, **measures):
    columns = [column(measure, seeds, reference) for measure in measures.values()]
    given = [x if isinstance(x, str) else f"{x:.4g}" for x in reference.values()]
    header = ["", source, *(name.replace("_", " ") for name in measures)]
    return f"**{title}**\n\n" + table(header, zip(reference, given, *columns, strict=True))


def warfarin_section(seeds):
    try:
        reference = remembered("studies", "nlmixr2_warfarin", _warfarin_reference)
    except FileNotFoundError:
        reference = {"estimates": {"cl": "", "v": ""}, "version": "(skipped: not found)"}
    title = "Warfarin: concentration and effect, with a lag and weight"
    source = f"nlmixr2 {reference['version']} SAEM"
    return beside(title, source, reference["estimates"], seeds, ours=warfarin)


def _warfarin_reference():
    if found := nlmixr2.run("warfarin", "saem"):
        return found
    raise FileNotFoundError("Rscript")


def egfp_section(seeds):
    scores = ["held-out log-likelihood per cell", "held-out loss over its null mean"]
    names = [*EGFP, "noise", *scores, "held-out coverage"]
    given = [EGFP.get(name, "") for name in names]
    ours = [column(egfp, seeds, names, prefix) for prefix in EGFP_FITS]
    gain, error = column(egfp, seeds, ["gain", "its error"])
    header = ["", "Arruda et al. 2024", *EGFP_FITS.values()]
    return (
        "**eGFP: fitted to every other cell, scored on the rest**\n\n"
        + table(header, zip(names, given, *ours, strict=True))
        + f"\n\nAutoSNN minus the better log-normal, in log-likelihood per cell: {gain} ± {error}."
    )


SECTIONS = {
    "tumour": lambda seeds: beside(
        "Breast tumours in mice",
        "nlmixr2 SAEM",
        TUMOUR,
        seeds,
        ours=tumour,
        with_one_value_times_1000=tumour_mistyped,
    ),
    "oral": lambda seeds: beside("oral_1cpt, single dose", "NONMEM", ORAL, seeds, ours=oral),
    "phenobarbital": lambda seeds: beside(
        "Phenobarbital; the last rows correlate the individuals' values with NONMEM's",
        "NONMEM",
        PHENOBARBITAL | {"individual cl": "goal 0.8", "individual v": "goal 0.9"},
        seeds,
        ours=phenobarbital,
    ),
    "theophylline": lambda seeds: beside(
        "Theophylline; coverage is of 90% predictive intervals, over four folds",
        "nlmixr2 SAEM",
        THEOPHYLLINE | {"held-out coverage": "ideally 0.9"},
        seeds,
        ours=theophylline,
    ),
    "virkler": lambda seeds: beside(
        "Virkler's cracks",
        "Least squares per specimen",
        VIRKLER,
        seeds,
        sampling_m_and_log_C=virkler,
        sampling_m_and_a_central_rate=virkler_centred,
    ),
    "warfarin": warfarin_section,
    "egfp": lambda _: egfp_section(1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fit the real studies.")
    parser.add_argument("studies", nargs="*", help=f"any of {list(SECTIONS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3, help="fits of each study but eGFP")
    options = parser.parse_args()
    if unknown := set(options.studies) - set(SECTIONS):
        parser.error(f"{sorted(unknown)} is not among {list(SECTIONS)}")
    if not DATA.is_dir():
        parser.error(f"the data sets are not in {DATA}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    for name in options.studies or SECTIONS:
        write_section(f"study {name}", SECTIONS[name](options.seeds))
