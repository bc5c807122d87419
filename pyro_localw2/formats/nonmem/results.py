"""A fit's results, in the files that NONMEM would have written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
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
    parameters, medians = study.sites.parameters, fit.summary()["median"]
    if missing := [x for x in map(name_of, study.sites.shared) if x not in medians]:
        raise ValueError(f"This is no fit of {path.name} as it is written: it has no {missing}.")
    values = {
        leaf: number(medians.get(name_of(leaf), x.start)) for leaf, x in parameters.shared.items()
    }
    posteriors = individuals(fit, study.data, draws=1024, seed=0)
    estimates, covariance = _estimates(study, fit, values)
    modes, conditional = _individuals(study, posteriors)
    files = dict(Tables(study, fit, values | modes).texts())
    texts = {"ext": estimates, "cov": covariance, "phi": conditional}
    files |= {f"{path.stem}.{suffix}": text for suffix, text in texts.items()}
    if folder.resolve() != path.parent.resolve():  # readers of results want the stream beside them
        data = study.dataset.path
        if plain := study.dataset.plain_copy():  # they take no quotes, semicolons or decimal commas
            data = folder / f"{data.name}.plain"
            files[data.name] = plain
        files[path.name] = _with_data_at(study, data.resolve())
    elif kept := {path.name, study.dataset.path.name} & {*files}:
        raise ValueError(f"The results would overwrite {min(kept)}. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        atomically(folder / name, lambda file, text=text: file.write(text.encode()))  # type: ignore[misc]
    return [folder / name for name in files]


def _with_data_at(study: Study, path: Path) -> str:
    data = study.stream.single("DATA")
    name = f'"{path}"'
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


def _estimates(study: Study, fit: Fit, values: Mapping[Expr, Tensor]) -> tuple[str, str]:
    """The texts of .ext and .cov. The errors pass from the sites by the delta method."""
    parameters, rows = study.sites.parameters, [(name_of(x), "value") for x in study.sites.shared]
    known = np.full((len(rows), len(rows)), np.nan)
    if rows and fit.estimates()["se"].notna().any():
        known = fit.covariance().reindex(index=rows, columns=rows).to_numpy()
    sizes = {name: max(x, name != "THETA") for name, x in parameters.sizes.items()}
    below = {x: zip(*np.tril_indices(sizes[x]), strict=True) for x in ("SIGMA", "OMEGA")}
    pairs = [(x, i + 1, j + 1) for x in below for i, j in below[x]]
    names = [f"THETA{i + 1}" for i in range(sizes["THETA"])]
    names += [f"{x}({i},{j})" for x, i, j in pairs]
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


def _individuals(study: Study, posteriors: Individuals) -> tuple[dict[Expr, Tensor], str]:
    """Each subject's most probable class and ETAs, and the text of .phi."""
    records, data = study.design.records, study.data
    etas = list(study.sites.etas)
    modes = {x: posteriors.modes[name_of(x)].double() for x in etas}
    weights = torch.ones(1024, len(data), 1, dtype=torch.float64)
    if study.sites.shares.outputs:
        classes = posteriors.draws[name_of(SUBPOPULATION)].double()
        modes[SUBPOPULATION] = posteriors.modes[name_of(SUBPOPULATION)].double()
        weights = (classes == modes[SUBPOPULATION])[..., None].double()
    draws = stacked([*(posteriors.draws[name_of(x)].double() for x in etas), weights[..., 0]])[
        ..., :-1
    ]
    total = weights.sum(0).clamp(min=1)
    spread = ((draws - (draws * weights).sum(0) / total) * weights).permute(1, 2, 0)
    spread = spread @ spread.mT / total[..., None]
    modes = dict.fromkeys(records.parameters.etas, torch.zeros(len(data)).double()) | modes
    size = max(records.parameters.sizes["OMEGA"], 1)
    every = [records.parameters.known.get(f"ETA({i + 1})", ZERO) for i in range(size)]
    place = torch.tensor([[x is y for y in etas] for x in every]).double().reshape(size, -1)
    below = np.tril_indices(size)
    columns = [
        stacked([modes.get(x, torch.zeros(len(data))) for x in every]),
        (place @ spread @ place.T)[:, *below],
    ]
    normal = study.observations.labels.isin(
        [k for k, x in study.observations.channels.items() if x.loadings]
    )
    counts = (normal & study.observations.limits.isna()).groupby(records.subject).sum()
    order = study.numbered(every=True).values[..., 0].nan_to_num(np.inf).amin(1).long()  # type: ignore[index]
    rows = []
    for count, index in enumerate(order.argsort().tolist()):
        objective = -2 * float(posteriors.log_likelihood[index]) - counts.iloc[count] * np.log(
            2 * np.pi
        )
        label = float(records.rows["ID"].iloc[int(order[index])])
        cells = [x for part in columns for x in part[index].tolist()]
        rows.append([count + 1, int(label) if label.is_integer() else label, *cells, objective])
    names = [f"ETA({i + 1})" for i in range(size)]
    names += [f"ETC({i + 1},{j + 1})" for i, j in zip(*below, strict=True)]
    return modes, _table(["SUBJECT_NO", "ID", *names, "OBJ"], rows)
