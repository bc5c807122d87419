"""When a method has nothing to say about a model, as opposed to failing on it."""

from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta

from ..dynamics.solution import collecting
from ..infer.plates import Message, is_measurement
from ..infer.simulation import Model
from ..infer.sites import Survey, survey
from ..infer.study import Study


class NotApplicableError(ValueError):
    """The method needs something that this model or these data do not have."""


def require_one_grid(study: Study, method: str) -> None:
    if len(study.times) > 1 or study.times.shape[-1] > 1:
        raise NotApplicableError(
            f"{method} compares subjects at the same time, but these have different times. Put "
            "them on one grid, with NaN in the gaps, or use LocalW2Loss()."
        )


def require_likelihood(
    model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], plate: str | None = None
) -> Survey:
    """The model's sites, provided that their values settle a density of the data."""
    found = survey(model, args, kwargs, plate, lambda name: True)
    node: Message = found.trace.nodes[found.plate]
    if len(node["value"]) < node["fn"].size:
        raise NotApplicableError(
            f"The plate {found.plate!r} subsamples, but this method starts from every subject's "
            "likelihood. Leave out subsample_size."
        )
    with poutine.block(), pyro.validation_enabled(False), torch.no_grad():
        with poutine.trace() as again, collecting() as solutions:
            poutine.replay(model, found.trace)(*args, **kwargs)
        if any(report.stochastic for report in solutions):
            raise NotApplicableError(
                "The dynamics are stochastic, so the model gives no likelihood of a trajectory. "
                "Use a method that only simulates, such as LocalW2Loss()."
            )
        for name, site in found.trace.nodes.items():
            if is_measurement(site):
                _require_density(site, again.trace.nodes[name])
    return found


def _require_density(site: Message, repeated: Message) -> None:
    if _is_exact(site["fn"]):
        raise NotApplicableError(
            f"Site {site['name']!r} is observed without noise, so it has no likelihood. Give it a "
            "noise model, such as Normal, or use LocalW2Loss()."
        )
    first, second = (x["fn"].log_prob(x["value"]) for x in (site, repeated))
    if not torch.allclose(first, second, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise NotApplicableError(
            f"Site {site['name']!r} depends on random numbers that are not sample sites, so it "
            "has no likelihood. Draw them with pyro.sample, or use LocalW2Loss()."
        )


def _is_exact(fn: Any) -> bool:
    inner = getattr(fn, "base", getattr(fn, "base_dist", None))
    return isinstance(fn, Delta) if inner is None else _is_exact(inner)
