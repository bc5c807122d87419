"""The folder in which a bootstrap keeps its finished refits."""

import hashlib
import json
from pathlib import Path

import torch

from .._files import atomically
from ..infer.loading import load
from ..infer.result import Fit
from .refitting import Refit, seeds


class Replicates:
    """One file for each refit, and a manifest that keeps another study from resuming on them."""

    def __init__(self, folder: Path, refit: Refit, steps: int, seed: int | None) -> None:
        self.folder, identity = folder, _identity(refit, steps)
        manifest = folder / "bootstrap.json"
        if not manifest.exists():
            if any(folder.glob("refit-*.fit")):
                raise ValueError(f"{folder} holds refits of unknown origin. Name another folder.")
            folder.mkdir(parents=True, exist_ok=True)
            chosen = seeds(None, 1)[0] if seed is None else int(seed)
            text = json.dumps({"identity": identity, "seed": chosen})
            atomically(manifest, lambda file: file.write(text.encode()))
        try:
            known = json.loads(manifest.read_text())
            matches = known["identity"] == identity and seed in (None, known["seed"])
        except (ValueError, KeyError, TypeError):
            matches = False
        if not matches:
            raise ValueError(
                f"{folder} holds the bootstrap of another fit, data set, loss, seed or number of "
                "steps. Delete it to start afresh, or name another folder."
            )
        self.seed: int = known["seed"]

    def finished(self, count: int) -> dict[int, Fit]:
        return {i: load(self._path(i)) for i in range(count) if self._path(i).exists()}

    def keep(self, index: int, fit: Fit) -> None:
        fit.save(self._path(index))

    def _path(self, index: int) -> Path:
        return self.folder / f"refit-{index:04d}.fit"


def _identity(refit: Refit, steps: int) -> str:
    tensors = [refit.fit.params[name] for name in sorted(refit.fit.params)]
    tensors += [
        x for population in refit.fit.learned.populations for x in population.state_dict().values()
    ]
    names = "radius", "num_particles", "prior_weight"
    settings = [type(refit.loss).__name__, steps, *(getattr(refit.loss, x, None) for x in names)]
    digest = hashlib.sha256(repr([settings, refit.subjects.digest()]).encode())
    for tensor in tensors:
        digest.update(tensor.detach().to("cpu", torch.float64).numpy().tobytes())
    return digest.hexdigest()
