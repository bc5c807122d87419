"""The saved form of a fit: a safetensors file with one JSON header. See ``docs/fitting.md``."""

import hashlib
import inspect
import json
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from .._files import atomically
from ..model.run import Model

FORMAT = 3
_KEY = "pyro_localw2"
Groups = dict[str, dict[str, Tensor]]


def write(path: Path, header: dict[str, Any], groups: Groups) -> None:
    import safetensors.torch

    tensors = {
        f"{group}/{name}": value.detach().cpu().contiguous().clone()
        for group, named in groups.items()
        for name, value in named.items()
    }
    text = json.dumps({"format": FORMAT, **header})
    content = safetensors.torch.save(tensors, {_KEY: text, "sha256": _digest(text, tensors)})
    atomically(path, lambda file: file.write(content))


def read(path: Path) -> tuple[dict[str, Any], Groups]:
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
    groups: Groups = {}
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


def literals(model: Model | None) -> set[str]:
    """The strings and names in a model's own code: without data, all there is to know it by."""

    def within(code: CodeType) -> set[str]:
        nested = [within(x) for x in code.co_consts if isinstance(x, CodeType)]
        return set(code.co_names).union({x for x in code.co_consts if isinstance(x, str)}, *nested)

    code = getattr(inspect.unwrap(model), "__code__", None) if model else None
    return within(code) if code else set()
