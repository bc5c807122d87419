"""Real studies, fitted with the default settings, beside their references.

    python -m benchmarks.studies [studies] [egfp]

The references are those listed with the data sets. Warfarin's is from `benchmarks/nlmixr2.R`.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import pyro_localw2 as lw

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
THEOPHYLLINE_NONMEM = {"ka": 1.49, "sd_log ka": 0.659, "v": 32.4, "sd_log v": 0.139, "k": 0.0873}
THEOPHYLLINE_NONMEM |= {"sd_log k": 0.142, "proportional": 0.131, "additive": 0.288}
THEOPHYLLINE_NONMEM |= {"se ka": 0.30, "se v": 1.66, "se k": 0.0043}
INFUSION = {"cl": 3.03, "sd_log cl": 0.175, "cl_weight": 0.660, "cl_age": -0.534, "cl_sex": 0.904}
INFUSION |= {"v": 32.4, "sd_log v": 0.216, "v_weight": 1.32, "v_age": 0.052, "v_sex": 0.947}
INFUSION |= {"noise": 0.224, "se cl": 0.116, "se cl_weight": 0.160, "se cl_age": 0.103}
INFUSION |= {"se cl_sex": 0.051, "se v": 1.58, "se v_weight": 0.202, "se v_age": 0.131}
INFUSION |= {"se v_sex": 0.068}
CLASSES = {"slow share": 0.667, "slow v": 69.4, "sd_log slow v": 0.215, "slow k": 0.100}
CLASSES |= {"sd_log slow k": 0.165, "fast v": 70.8, "sd_log fast v": 0.222, "fast k": 0.509}
CLASSES |= {"sd_log fast k": 0.245, "noise": 0.101}
CENSORED = {"cl": 5.35, "sd_log cl": 0.393, "v1": 4.94, "sd_log v1": 0.343, "q": 2.28}
CENSORED |= {"sd_log q": 0.335, "v2": 10.9, "sd_log v2": 0.429, "noise": 0.269}
WARFARIN = {"ka": 1.03, "sd_log ka": 0.601, "lag": 0.848, "sd_log lag": 0.689, "cl": 0.1377}
WARFARIN |= {"sd_log cl": 0.247, "v": 7.96, "sd_log v": 0.139, "ic50": 1.142, "sd_log ic50": 0.407}
WARFARIN |= {"kout": 0.0534, "sd_log kout": 0.061, "baseline": 96.7, "sd_log baseline": 0.051}
WARFARIN |= {"additive": 0.511, "proportional": 0.117, "effect_noise": 3.75}
REMIFENTANIL = {"age_v1": -0.02, "age_q2": -0.81, "age_q3": -0.94}
EGFP = {"production": 275.0, "sd_log production": 0.81, "onset": 1.07, "sd_log onset": 0.47}
EGFP |= {"offset": 7.8}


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
    if fit.likelihood is not None:
        errors = fit.estimates()["se"].items()
        found |= {f"se {site}": x for (site, kind), x in errors if kind in ("median", "value")}
        found |= {"OFV": fit.likelihood.ofv, "shape": fit.likelihood.shape}
    return found | {"converged": fit.converged, "notices": fit.notices}


def individual_correlations(fit, data):
    draws = lw.individuals(fit, data, seed=0).draws
    etas = pd.read_csv(DATA / "phenobarbital.phi", sep=r"\s+", skiprows=1, index_col="ID")
    return {
        f"individual {name}": np.corrcoef(draws[name].log().mean(0), etas.loc[data.ids, eta])[0, 1]
        for name, eta in (("cl", "ETA(1)"), ("v", "ETA(2)"))
    }


def by_class(fit, data):
    """The two classes, told apart in the gap between their rates."""
    draws = fit.sample(100_000, seed=0)
    slow = draws["k"] < 0.2
    found = {"slow share": float(slow.float().mean())}
    for label, members in (("slow", slow), ("fast", ~slow)):
        for name, x in ((name, draws[name][members]) for name in ("v", "k")):
            found |= {
                f"{label} {name}": float(x.median()),
                f"sd_log {label} {name}": float(x.log().std()),
            }
    return found


def plain_correlation(fit, data):
    draws = fit.sample(20_000, seed=0)
    return {"correlation": np.corrcoef(draws["m"], draws["log_c"])[0, 1]}


class Study(NamedTuple):
    model: Callable
    read: Callable
    source: str
    reference: dict
    correlated: bool
    ofv: float | str = ""
    extra: Callable = lambda fit, data: {}


STUDIES = {
    "tumours": Study(
        models.tumour,
        models.tumour_data,
        "nlmixr2 SAEM",
        TUMOUR,
        True,
        extra=lambda fit, _: estimates(fit, ("alpha", "beta")),
    ),
    "theophylline": Study(
        models.theophylline, models.theophylline_data, "nlmixr2 SAEM", THEOPHYLLINE, False
    ),
    "theophylline, combined noise": Study(
        models.theophylline_nonmem,
        models.theophylline_nonmem_data,
        "NONMEM FOCEI",
        THEOPHYLLINE_NONMEM,
        True,
        92.83,
    ),
    "phenobarbital": Study(
        models.phenobarbital,
        models.phenobarbital_data,
        "NONMEM",
        PHENOBARBITAL,
        False,
        586.28,
        individual_correlations,
    ),
    "oral_1cpt": Study(models.oral, models.oral_data, "NONMEM", ORAL, False),
    "infusion with covariates": Study(
        models.infusion, models.infusion_data, "NONMEM FOCEI", INFUSION, False, 1053.3
    ),
    "two classes": Study(
        models.two_classes, models.two_classes_data, "NONMEM", CLASSES, True, -9967.3, by_class
    ),
    "censored": Study(
        models.censored, models.censored_data, "NONMEM Laplace", CENSORED, True, -31.28
    ),
    "warfarin": Study(models.warfarin, models.warfarin_data, "nlmixr2 SAEM", WARFARIN, False),
    "remifentanil": Study(
        models.remifentanil, models.remifentanil_data, "a plain SAEM", REMIFENTANIL, False
    ),
    "Virkler's cracks": Study(
        models.virkler,
        models.virkler_data,
        "least squares per specimen",
        VIRKLER,
        True,
        extra=plain_correlation,
    ),
}


def measured(name, seed, gaussian=False):
    def measure():
        study = STUDIES[name]
        data, guide = (
            study.read(),
            lw.AutoGaussianPopulation(study.model, correlated=study.correlated),
        )
        fit = fitted(study.model, data, seed, guide=guide if gaussian else None)
        return estimates(fit) | study.extra(fit, data)

    return remembered("studies", f"{name} {seed}" + " gaussian" * gaussian, measure)


def agrees(name, found, reference):
    """Within half a standard error, or else 5%; 10% for an SD, and 30% for a standard error."""
    share = 0.3 if name.startswith("se ") else 0.1 if name.startswith("sd") else 0.05
    allowed = reference.get(f"se {name}", 2 * share * abs(reference[name])) / 2
    return abs(found[name] - reference[name]) <= allowed


def seed_gap(runs, name):
    """On the log scale for a median, and as it is for an SD or a slope."""
    values = np.array([run[name] for run in runs])
    plain = name.startswith("sd") or "age" in name or "weight" in name or (values <= 0).any()
    return np.ptp(values if plain else np.log(values))


def overview(seeds):
    rows = []
    for name, study in STUDIES.items():
        runs, reference = [measured(name, seed) for seed in range(seeds)], study.reference
        gaussian, first = measured(name, 0, gaussian=True), runs[0]
        apart = [
            f"{x} {first[x]:.3g} ({reference[x]:.3g})"
            for x in reference
            if not agrees(x, first, reference)
        ]
        gap = max(seed_gap(runs, x) for x in reference if not x.startswith("se "))
        values = [
            x if isinstance(x, str) else f"{x:.1f}"
            for x in (first["OFV"], gaussian["OFV"], study.ofv)
        ]
        agreed = f"{len(reference) - len(apart)} of {len(reference)}"
        rows.append(
            [name, study.source, first["shape"], agreed, "; ".join(apart), f"{gap:.3f}", *values]
        )
    header = [
        "Study",
        "Reference",
        "Shape chosen",
        "Agree",
        "The others: ours (theirs)",
        "Gap between seeds",
    ]
    return table([*header, "OFV", "OFV, Gaussian", "Their OFV"], rows)


def egfp():
    """Fit every other cell with each guide, and score both on the same held-out cells."""
    data, found, scores = models.egfp_data(), {}, []
    for prefix, guide in (("", lw.AutoSNN), ("gaussian ", lw.AutoGaussianPopulation)):
        fit = fitted(models.egfp, data[::2], 0, guide=guide(models.egfp))
        scores.append(lw.individuals(fit, data[1::2], draws=64, seed=0).log_likelihood)
        own = estimates(fit) | {
            "held-out log-likelihood per cell": float(scores[-1].mean()),
            "held-out coverage": lw.predictive_check(fit, data[1::2], 50, seed=0).coverage,
        }
        found |= {prefix + name: value for name, value in own.items()}
    gain = scores[0] - scores[1]
    return found | {"gain": float(gain.mean()), "its error": float(gain.std() / len(gain) ** 0.5)}


def egfp_section(_):
    found = remembered("studies", "egfp", egfp)
    names = [
        *EGFP,
        "noise",
        "shape",
        "converged",
        "held-out log-likelihood per cell",
        "held-out coverage",
    ]
    rows = [[x, EGFP.get(x, ""), found.get(x, ""), found.get(f"gaussian {x}", "")] for x in names]
    gain = f"The default leads by {found['gain']:.2f} ± {found['its error']:.2f} nats a cell."
    return table(["", "Arruda et al. 2024", "default", "log-normal"], rows) + f"\n\n{gain}"


SECTIONS = {"studies": overview, "egfp": egfp_section}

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
        write_section(name, SECTIONS[name](options.seeds))
