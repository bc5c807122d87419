"""Draws of the sites that only the model can produce, so that a fit can do without it."""

from typing import Any

import torch
from torch import Tensor

from .plates import Message, frame_of, is_latent
from .simulation import Simulator
from .sites import survey

_ROWS = 10_000
_MOST_RUNS = 400
_LARGEST_DERIVED = 8


@torch.no_grad()
def tabulate(
    simulator: Simulator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Joint draws and the role of each site, or nothing if the populations hold them all.

    These are the sites in ``keep_prior``, those of Pyro's own guides, and deterministic ones that
    follow from a subject's parameters alone, and so carry none of its data.
    """
    run = simulator.runs(1, args, kwargs)[0]
    owned = {name for part in simulator.parts for name in part._learned.sites}
    roles = {
        name: "population" if frame_of(site, run.plate) else "shared"
        for name, site in run.trace.nodes.items()
        if is_latent(site) and name not in owned
    }
    conditional = any(part.covariates for part in simulator.parts)
    subjects = len(run.sites[0].observed)
    candidates = [x for x in run.trace.nodes.values() if _may_be_derived(x, subjects)]
    if candidates and not conditional:
        alike = survey(simulator.model, args, kwargs, run.plate, owned.__contains__).trace.nodes
        for name in (site["name"] for site in candidates):
            if torch.allclose(alike[name]["value"], alike[name]["value"][:1], rtol=1e-5, atol=0):
                roles[name] = "derived"
    if not roles:
        return {}, {}
    names = [
        *roles,
        *(x["name"] for x in run.latent(True) if x["name"] in owned and not conditional),
    ]
    count = -(-_ROWS // subjects)
    runs = simulator.runs(count if simulator.batchable else min(count, _MOST_RUNS), args, kwargs)
    order = torch.randperm(subjects * sum(each.copies for each in runs))[:_ROWS]
    table = {}
    for name in names:
        site, values = run.trace.nodes[name], [each.trace.nodes[name]["value"] for each in runs]
        if roles.get(name) == "shared":
            stacked = torch.cat([value.reshape(-1, *site["value"].shape) for value in values])
            table[name] = stacked.median(0, keepdim=True).values
        elif roles.get(name) == "derived":
            table[name] = torch.cat([x.reshape(-1, *site["value"].shape[1:]) for x in values])[
                order
            ]
        else:
            event = site["fn"].event_shape
            flat = torch.cat([runs[0].by_subject(site, x, len(event)) for x in values]).flatten(
                0, 1
            )
            batch = list(site["fn"].batch_shape)
            del batch[getattr(frame_of(site, run.plate), "dim", -1)]
            table[name] = flat.reshape(-1, *(n for n in batch if n > 1), *event)[order]
    return table, roles


def _may_be_derived(site: Message, subjects: int) -> bool:
    if not site.get("infer", {}).get("_deterministic"):
        return False
    value = site["value"]
    varies = value.shape[:1] == (subjects,) and bool((value != value[:1]).any())
    return varies and value.dim() <= 2 and value[0].numel() <= _LARGEST_DERIVED
