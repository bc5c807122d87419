"""A fit's results, in the files that NONMEM would have written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ..._files import atomically
from ...analysis import individuals
from ...analysis.posteriors import Individuals
from ...compiler.derivatives import tangents
from ...compiler.expression import ONE, ZERO, Expr
from ...infer import Fit
from ..formulas import Formulas, name_of, number, stacked
from .reading import Study, read_study
from .records import SUBPOPULATION
from .tables import Tables

_METHOD = "Marginal Likelihood by pyro_localw2"
_PLACE = "Problem=1 Subproblem=0 Superproblem1=0 Iteration1=0 Superproblem2=0 Iteration2=0"
_FINAL, _NO_ERROR = -1_000_000_000, 1e10


def write_results(path: Path, fit: Fit, folder: Path) -> list[Path]:
    study = read_study(path, False)
    if fit.likelihood is None:
        raise ValueError(f"This fit has no likelihood, since {fit.unrefined}.")
    parameters, medians = study.design.records.parameters, fit.summary()["median"]
    if missing := [x for x in map(name_of, study.sites.shared) if x not in medians]:
        raise ValueError(f"This is no fit of {path.name} as it is written: it has no {missing}.")
    values = {
        leaf: number(medians.get(name_of(leaf), x.start)) for leaf, x in parameters.shared.items()
    }
    found = individuals(fit, study.data, draws=1024, seed=0)
    estimates, covariance = _estimates(study, fit, values, _covariance(study, found, values))
    own, conditional = _individuals(study, found, values)
    files = dict(Tables(study, fit, values | own).texts())
    files |= {
        f"{path.stem}.{x}": y
        for x, y in (("ext", estimates), ("cov", covariance), ("phi", conditional))
    }
    if folder.resolve() != path.parent.resolve():  # readers of results want the stream beside them
        files[path.name] = _with_absolute_data(study)
    elif kept := {path.name, study.dataset.path.name} & {*files}:
        raise ValueError(f"The results would overwrite {min(kept)}. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        atomically(folder / name, lambda file, text=text: file.write(text.encode()))  # type: ignore[misc]
    return [folder / name for name in files]


def _with_absolute_data(study: Study) -> str:
    data = study.stream.single("DATA")
    name = f'"{study.dataset.path.resolve()}"'
    moved = re.sub(r"""\A(\s*)("[^"]*"|'[^']*'|\S+)""", lambda x: x[1] + name, data.text)
    return study.stream.text.replace(data.text, moved, 1)


def _table(names: Sequence[str], rows: Iterable[Sequence[object]], goal: str = "") -> str:
    """Each cell is 13 wide, as NONMEM has it, but for the objective's value."""

    def cell(name: str, value: object) -> str:
        if isinstance(value, str | int):
            return f" {value:<12}" if isinstance(value, str) else f"{value:13d}"
        return f"    {value:.16G}" if name == "OBJ" else f"{value:13.5E}"

    lines = ["".join(map(cell, names, row)) for row in (names, *rows)]
    return "\n".join([f"TABLE NO.     1: {_METHOD}: {goal}{_PLACE}", *lines, ""])


def _log_density(study: Study, values: Mapping[Expr, Tensor]) -> Tensor:
    """Of each subject's data and own sites."""
    named = {name_of(k): x.long() if k is SUBPOPULATION else x for k, x in values.items()}
    nodes = pyro.poutine.trace(pyro.condition(study.model, named)).get_trace(study.data).nodes
    sites: list[Any] = [
        x for x in nodes.values() if x["type"] == "sample" and x["cond_indep_stack"]
    ]
    return stacked([x["fn"].log_prob(x["value"]) for x in sites]).sum(-1)


@torch.enable_grad()
def _covariance(study: Study, found: Individuals, values: Mapping[Expr, Tensor]) -> np.ndarray:
    """Of the shared sites: the fit's errors, with the correlations of the subjects' scores.

    A subject's score is the posterior mean of its joint density's.
    """
    shared = {x: values[x].repeat(len(study.data)).requires_grad_() for x in study.sites.shared}
    own = [x for x in (*study.sites.etas, SUBPOPULATION) if name_of(x) in found.draws]
    for draws in torch.arange(256).split(32) if shared else ():
        given = {x: found.draws[name_of(x)][draws] for x in own}
        _log_density(study, {**shared, **given}).sum().backward()
    rows = [(name_of(leaf), "value") for leaf in shared]
    errors = found.fit.estimates()["se"].reindex(rows).to_numpy()
    scores = np.reshape([x.grad for x in shared.values()], (-1, len(study.data)))
    scores = np.nan_to_num(scores * errors[:, None])
    inverse = np.linalg.inv(scores @ scores.T + 1e-9 * np.eye(len(rows)))
    scale = errors / np.sqrt(inverse.diagonal())
    return inverse * scale * scale[:, None]


def _estimates(
    study: Study, fit: Fit, values: Mapping[Expr, Tensor], known: np.ndarray
) -> tuple[str, str]:
    """The texts of .ext and .cov. The errors pass from the sites by the delta method."""
    parameters = study.design.records.parameters
    sizes = {name: max(x, name != "THETA") for name, x in parameters.sizes.items()}
    pairs = [
        (x, i + 1, j + 1)
        for x in ("SIGMA", "OMEGA")
        for i, j in zip(*np.tril_indices(sizes[x]), strict=True)
    ]
    names = [f"THETA{i + 1}" for i in range(sizes["THETA"])] + [
        "{}({},{})".format(*x) for x in pairs
    ]
    plain = [parameters.known.get(re.sub(r"(?<=THETA)(\d+)", r"(\1)", x), ZERO) for x in names]
    sds = {(x, i): parameters.known.get(f"{x}({i},{i})", ZERO) ** 0.5 for x, i, _ in pairs}
    scaled = [ZERO] * sizes["THETA"]  # as SDs and correlations
    for (x, i, j), value in zip(pairs, plain[sizes["THETA"] :], strict=True):
        scaled.append(sds[x, i] if i == j else value / (sds[x, i] * sds[x, j]))

    def numbers(formulas: list[Expr]) -> np.ndarray:
        return stacked(Formulas(formulas)(values)).numpy()

    def covariance(formulas: list[Expr]) -> np.ndarray:
        slopes = np.reshape(
            [numbers(tangents(formulas, {x: ONE})) for x in study.sites.shared], (-1, len(names))
        )
        unknown = (slopes[np.isnan(known.diagonal())] != 0).any(0)
        return np.where(
            unknown | unknown[:, None], np.nan, slopes.T @ np.nan_to_num(known) @ slopes
        )

    matrix = covariance(plain)
    errors = [np.sqrt(x.diagonal()) for x in (matrix, covariance(scaled))]
    errors, fixed = [np.where(x > 0, x, _NO_ERROR) for x in errors], errors[0] == 0
    errors[1][: sizes["THETA"]] = 0
    ofv = fit.likelihood.ofv  # type: ignore[union-attr]
    lines = [[0, *numbers(plain), ofv], [_FINAL, *numbers(plain), ofv]]
    more = {1: errors[0], 4: numbers(scaled), 5: errors[1], 6: 1.0 * fixed}
    lines += [[_FINAL - code, *row, 0.0] for code, row in more.items()]
    goal = "Goal Function=MINIMUM VALUE OF OBJECTIVE FUNCTION: "
    named = ([name, *row] for name, row in zip(names, matrix, strict=True))
    return _table(["ITERATION", *names, "OBJ"], lines, goal), _table(["NAME", *names], named)


def _individuals(
    study: Study, found: Individuals, values: Mapping[Expr, Tensor]
) -> tuple[dict[Expr, Tensor], str]:
    """Each subject's most probable class and ETAs, and the text of .phi."""
    records, data = study.design.records, study.data
    etas, own = list(study.sites.etas), {}
    weights = torch.ones(1024, len(data), 1, dtype=torch.float64)
    if study.sites.shares.outputs:
        classes = found.draws[name_of(SUBPOPULATION)].double()
        own[SUBPOPULATION] = classes.mode(0).values
        weights = (classes == own[SUBPOPULATION])[..., None].double()
    draws = stacked([*(found.draws[name_of(x)].double() for x in etas), weights[..., 0]])[..., :-1]
    means = (draws * weights).sum(0) / weights.sum(0)
    spread = ((draws - means) * weights).permute(1, 2, 0)
    spread = spread @ spread.mT / weights.sum(0)[..., None]
    own |= zip(etas, _modes(study, {**values, **own}, means, spread).unbind(-1), strict=True)
    own = dict.fromkeys(records.parameters.etas, torch.zeros(len(data)).double()) | own
    size = max(records.parameters.sizes["OMEGA"], 1)
    every = [records.parameters.known.get(f"ETA({i + 1})", ZERO) for i in range(size)]
    place = torch.tensor([[x is y for y in etas] for x in every]).double().reshape(size, -1)
    below = np.tril_indices(size)
    columns = [
        stacked([own.get(x, torch.zeros(len(data))) for x in every]),
        (place @ spread @ place.T)[:, *below],
    ]
    normal = study.observations.labels.isin(
        [k for k, x in study.observations.channels.items() if x.loadings]
    )
    counts = (normal & study.observations.limits.isna()).groupby(records.subject).sum()
    order = study.numbered(every=True).values[..., 0].nan_to_num(np.inf).amin(1).long()  # type: ignore[index]
    rows = []
    for count, index in enumerate(order.argsort().tolist()):
        objective = -2 * float(found.log_likelihood[index]) - counts.iloc[count] * np.log(2 * np.pi)
        label = float(records.rows["ID"].iloc[int(order[index])])
        cells = [x for part in columns for x in part[index].tolist()]
        rows.append([count + 1, int(label) if label.is_integer() else label, *cells, objective])
    names = [f"ETA({i + 1})" for i in range(size)] + [
        f"ETC({i + 1},{j + 1})" for i, j in zip(*below, strict=True)
    ]
    return own, _table(["SUBJECT_NO", "ID", *names, "OBJ"], rows)


def _modes(study: Study, values: Mapping[Expr, Tensor], start: Tensor, spread: Tensor) -> Tensor:
    """Climb from each posterior's mean, with its covariance in place of the inverse curvature."""

    def density(point: Tensor) -> tuple[Tensor, Tensor]:
        point = point.detach().requires_grad_()
        given = {**values, **dict(zip(study.sites.etas, point.unbind(-1), strict=True))}
        total = _log_density(study, given)
        return total.detach(), torch.autograd.grad(total.sum(), point)[0]

    if not study.sites.etas:
        return start
    point, share = start, torch.ones_like(start[:, :1])
    with torch.enable_grad():
        height, slope = density(point)
        for _ in range(100):
            step = share * (spread @ slope[..., None])[..., 0]
            if not ((step * slope).sum(-1) > 1e-9).any():
                break
            new, tilt = density(point + step)
            better = new > height + (step * slope).sum(-1) / 4
            point, slope = (
                (point + step).where(better[:, None], point),
                tilt.where(better[:, None], slope),
            )
            height, share = (
                new.where(better, height),
                share * torch.where(better, 1.2, 0.5)[:, None],
            )
    return point
