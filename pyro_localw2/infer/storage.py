"""The saved form of a fit: a safetensors file with one JSON header. See ``docs/format.md``."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuideList
from torch import Tensor

from .autoguides import AutoGaussianPopulation, AutoParticles, AutoSNN
from .files import atomically
from .guide import PopulationGuide
from .notices import Confidential
from .population import Population
from .result import Fit
from .simulation import Model

FORMAT = 1
_KEY = "pyro_localw2"
_PLAIN = ("losses", "converged", "notices", "subjects")


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    import safetensors.torch

    groups = {"params": fit.params, "table": fit._table}
    groups |= {f"population{i}": each.state_dict() for i, each in enumerate(fit._populations)}
    tensors = {
        f"{group}/{name}": value.detach().cpu().contiguous().clone()
        for group, named in groups.items()
        for name, value in named.items()
    }
    header = {name: getattr(fit, name) for name in _PLAIN} | {
        "format": FORMAT,
        # Notices name subjects and their values, which the file must not hold.
        "notices": [notice for notice in fit.notices if not isinstance(notice, Confidential)],
        "populations": [population.describe() for population in fit._populations],
        "roles": fit._roles,
        "plate": fit._plate,
        "spelled_out": sorted(_literals(fit.model) & set(fit._roles)),
    }
    text = json.dumps(header)
    content = safetensors.torch.save(tensors, {_KEY: text, "sha256": _digest(text, tensors)})
    atomically(Path(path), lambda file: file.write(content))


def load(path: str | os.PathLike[str], model: Model | None = None) -> Fit:
    """Open a file written by `Fit.save`.

    It samples and summarises as the saved fit did. Give the ``model`` too, to simulate or to go
    on training with ``fit.guide``; the saved ``pyro.param`` values are in ``fit.params``.
    """
    header, groups = _read(Path(path))
    populations = [Population.restore(description) for description in header["populations"]]
    for index, population in enumerate(populations):
        population.load_state_dict(groups.get(f"population{index}", {}))
    fit = Fit(
        **{name: header[name] for name in _PLAIN},
        params=groups.get("params", {}),
        _populations=populations,
        _table=dict(sorted(groups.get("table", {}).items())),
        _roles=header["roles"],
        _plate=header["plate"],
    )
    if model is not None:
        literals = _literals(model)
        missing = [name for name in header["spelled_out"] if name not in literals]
        if missing and "sample" in literals:
            raise ValueError(
                f"{path} was fitted with another model: this one has no site {missing}. Pass the "
                "model that was fitted, or none to only sample."
            )
        fit.model, fit.guide = model, rebuild_guide(fit, model)
    return fit


def rebuild_guide(fit: Fit, model: Model) -> Any:
    """A new guide that starts from a copy of the fit's populations."""
    owned = {name for population in fit._populations for name in population.sites}
    kept = [name for name in fit._table if name not in owned and fit._roles[name] != "derived"]
    if len(fit._populations) == 1:
        return _guide_of(fit._populations[0], model, fit._plate, kept)
    guide = AutoGuideList(model)
    for population in fit._populations:
        part = poutine.block(model, expose=list(population.sites))
        guide.append(_guide_of(population, part, fit._plate, kept))
    return guide


def _guide_of(population: Population, model: Model, plate: str, kept: list[str]) -> PopulationGuide:
    options = population.options
    kind: Callable[..., PopulationGuide] = AutoSNN
    if options["kind"] == "particles":
        kind = AutoParticles
    elif "correlated" in options:
        kind = AutoGaussianPopulation
    guide = kind(model, plate=plate, keep_prior=kept)
    guide.options, guide.covariates = options, list(population.encoding.columns)
    guide.add_module("_population", deepcopy(population))
    return guide


def _read(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    import safetensors

    path.open("rb").close()  # a missing or unreadable file gets Python's own error
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata[_KEY])
        newer = header["format"] > FORMAT
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise ValueError(
            f"{path} is not a whole file written by Fit.save: it is truncated, damaged or of "
            "another kind. Copy or save it again."
        ) from error
    if newer:
        raise ValueError(
            f"{path} has format version {header['format']}, and this release reads up to {FORMAT}. "
            "Upgrade pyro_localw2 to a newer release."
        )
    if metadata.get("sha256") != _digest(metadata[_KEY], tensors):
        raise ValueError(f"{path} is damaged: its checksum is wrong. Copy or save it again.")
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return header, groups


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _literals(model: Model | None) -> set[str]:
    """The strings and names in a model's own code: without data, all there is to know it by."""

    def within(code: CodeType) -> set[str]:
        nested = [within(x) for x in code.co_consts if isinstance(x, CodeType)]
        return set(code.co_names).union({x for x in code.co_consts if isinstance(x, str)}, *nested)

    code = getattr(inspect.unwrap(model), "__code__", None) if model else None
    return within(code) if code else set()
