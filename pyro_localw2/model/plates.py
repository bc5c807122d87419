"""Find the observed sites of a model run, and the plate that holds its subjects."""

from collections.abc import Container
from typing import Any

from pyro.distributions import Unit
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.util import site_is_subsample

# Pyro types every field of a message as optional, which says nothing once a site has run.
Message = Any
Nodes = dict[str, Message]
"""The sample and param sites of one run, in order."""


def is_measurement(site: Message) -> bool:
    """Pyro also marks ``deterministic`` and ``factor`` sites as observed."""
    return (
        site["type"] == "sample"
        and site["is_observed"]
        and not site["infer"].get("_deterministic")
        and not isinstance(site["fn"], Unit)
    )


def is_latent(site: Message) -> bool:
    # obs_mask= adds a site for the gaps of an observed one, which is no parameter.
    return (
        site["type"] == "sample"
        and not site["is_observed"]
        and not site_is_subsample(site)
        and not site["name"].endswith("_unobserved")
    )


def is_occasion(site: Message) -> bool:
    """Such a site keeps its prior, and is no part of a fit, since designs differ in them."""
    return "occasion" in site.get("infer", {})


def is_kept(site: Message, names: Container[str] = ()) -> bool:
    """Whether the site keeps the model's own distribution, by name or by the model's mark."""
    return site["name"] in names or bool(site.get("infer", {}).get("keep_prior"))


def frame_of(site: Message, plate: str | None) -> CondIndepStackFrame | None:
    return next((frame for frame in site["cond_indep_stack"] if frame.name == plate), None)


def subject_dim(site: Message, plate: str | None) -> int:
    """The subjects' axis in the site's batch shape, counted from the right."""
    frame = frame_of(site, plate)
    assert frame is not None and frame.dim is not None
    return frame.dim


def subject_plate(nodes: Nodes, plate: str | None) -> str:
    """The name of the subject plate: ``plate``, or else the observed sites' outermost one."""
    observed = [site for site in nodes.values() if is_measurement(site)]
    if not observed:
        raise ValueError(
            "The model has no observed site. Add observe(name, distribution, data) or "
            "pyro.sample(name, distribution, obs=values), and pass data that has values."
        )
    for site in observed:
        _check_plates(site, plate)
    if plate is not None:
        return plate
    outermost = {site["name"]: site["cond_indep_stack"][0].name for site in observed}
    if len(set(outermost.values())) > 1:
        raise ValueError(
            f"The observed sites have different outermost plates, {outermost}, so it is not clear "
            "which holds the subjects. Put them in one plate, and name it with plate=."
        )
    outer = observed[0]["cond_indep_stack"][0].name
    latent = [site for site in nodes.values() if is_latent(site)]
    for inner in observed[0]["cond_indep_stack"][1:]:
        for site in latent:
            if frame_of(site, inner.name) and not frame_of(site, outer):
                raise ValueError(
                    f"Site {observed[0]['name']!r} has {outer!r} as its outermost plate, but site "
                    f"{site['name']!r} varies over {inner.name!r} alone, so it is not clear which "
                    f"holds the subjects. Give the guide plate={inner.name!r} or plate={outer!r}."
                )
    return outer


def _check_plates(site: Message, plate: str | None) -> None:
    frames = site["cond_indep_stack"]
    if not frames or (plate is not None and frame_of(site, plate) is None):
        wanted = "a subject plate" if plate is None else f"the subject plate {plate!r}"
        raise ValueError(
            f"The observed site {site['name']!r} is not inside {wanted}. Put it, and the sites "
            f"that vary by subject, inside `with pyro.plate({plate or 'subjects'!r}, len(data)):`."
        )
    for frame in frames:
        if not frame.vectorized:
            raise ValueError(
                f"The observed site {site['name']!r} is inside the sequential plate "
                f"{frame.name!r}. Use `with pyro.plate(...)` and batched tensors, not a for loop."
            )
