"""A site's support as plain data, which a saved file can hold, and the map onto it."""

from typing import Any

import torch
from pyro.distributions import constraints
from torch.distributions import Transform, biject_to

Support = dict[str, Any]

_BOUNDED = {
    "interval": ("lower_bound", "upper_bound"),
    "half_open_interval": ("lower_bound", "upper_bound"),
    "greater_than": ("lower_bound",),
    "greater_than_eq": ("lower_bound",),
    "less_than": ("upper_bound",),
}
_FIXED = (
    "real",
    "simplex",
    "corr_cholesky",
    "corr_matrix",
    "ordered_vector",
    "positive_ordered_vector",
    "softplus_positive",
)


def describe_support(constraint: Any) -> Support | None:
    """Its name and its bounds, as tensors; None if it is not a continuous support that we know."""
    while isinstance(constraint, torch.distributions.constraints.independent):
        constraint = constraint.base_constraint
    for kind in _FIXED:
        if type(constraint) is type(getattr(constraints, kind)):
            return {"kind": kind, "bounds": []}
    for kind, names in _BOUNDED.items():
        if isinstance(constraint, getattr(constraints, kind)):
            return {"kind": kind, "bounds": [getattr(constraint, name) for name in names]}
    return None


def is_positive(support: Support | None) -> bool:
    """Whether a site lies above zero whatever its population, and so has a logarithm."""
    if support is None:
        return False
    if support["kind"] in ("simplex", "positive_ordered_vector", "softplus_positive"):
        return True
    bounded = support["kind"] in _BOUNDED and support["kind"] != "less_than"
    return bounded and bool((torch.as_tensor(support["bounds"][0]) >= 0).all())


def is_logarithmic(support: Support | None) -> bool:
    """Whether the site's unconstrained value is its logarithm."""
    if support is None or not support["kind"].startswith("greater_than"):
        return False
    return not torch.as_tensor(support["bounds"][0]).any()


def transform_onto(support: Support, like: torch.Tensor) -> Transform:
    """The bijection from unconstrained space, with bounds in the dtype and device of ``like``."""
    if support["kind"] in _FIXED:
        return biject_to(getattr(constraints, support["kind"]))
    if support["kind"] not in _BOUNDED:
        raise ValueError(f"{support['kind']!r} is not a known support.")
    if support["kind"].startswith("greater_than") and support["bounds"] == [0.0]:
        return torch.distributions.ExpTransform()
    bounds = (like.new_tensor(x) if isinstance(x, list) else x for x in support["bounds"])
    return biject_to(getattr(constraints, support["kind"])(*bounds))
