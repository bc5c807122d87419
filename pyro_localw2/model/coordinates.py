"""A model's continuous sites as one unconstrained vector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .sites import Site
from .supports import is_logarithmic, transform_onto

_EXP_LIMIT = 80.0  # exp(89) overflows float32


class Coordinates:
    """``free`` values are unconstrained; ``standard`` ones are those in SDs of the priors."""

    def __init__(self, sites: Sequence[Site], like: Tensor) -> None:
        self.sites = list(sites)
        self.loc = like.new_tensor([x for site in sites for x in site.loc])
        self.scale = like.new_tensor([x for site in sites for x in site.scale])
        self._transforms = [transform_onto(site.support, like) for site in sites]
        self._all_logs = all(not x.free_shape and is_logarithmic(x.support) for x in sites)

    def __len__(self) -> int:
        return len(self.loc)

    def free(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.loc, self.scale, standard.to(self.loc))

    def standard(self, free: Tensor) -> Tensor:
        return (free - self.loc) / self.scale

    def constrain(self, free: Tensor) -> dict[str, Tensor]:
        """Each site's ``(..., *shape)`` values, from ``(..., len(self))``."""
        if self._all_logs:  # the usual case, at once
            parts = free.clamp(-_EXP_LIMIT, _EXP_LIMIT).exp().unbind(-1)
            return {site.name: part for site, part in zip(self.sites, parts, strict=True)}
        values = {}
        for site, onto, part in zip(self.sites, self._transforms, self.split(free), strict=True):
            unbounded = site.support["kind"] in ("real", "ordered_vector")
            values[site.name] = onto(part if unbounded else part.clamp(-_EXP_LIMIT, _EXP_LIMIT))
        return values

    def unconstrain(self, values: dict[str, Tensor], count: int) -> Tensor:
        """``(count, len(self))`` standard coordinates of ``(count, *shape)`` values."""
        pairs = zip(self.sites, self._transforms, strict=True)
        parts = [
            onto.inv(values[site.name].to(self.loc)).reshape(count, -1) for site, onto in pairs
        ]
        return self.standard(torch.cat([self.loc.new_zeros(count, 0), *parts], 1))

    def log_volume(self, free: Tensor, values: dict[str, Tensor]) -> Tensor:
        """The log Jacobian of `constrain`, for each vector."""
        total = free.new_zeros(free.shape[:-1])
        for site, onto, part in zip(self.sites, self._transforms, self.split(free), strict=True):
            terms = onto.log_abs_det_jacobian(part, values[site.name])
            total = total + terms.reshape(*total.shape, -1).sum(-1)
        return total

    def split(self, free: Tensor) -> list[Tensor]:
        parts = free.split([len(site.loc) for site in self.sites], -1) if self.sites else ()
        pairs = zip(self.sites, parts, strict=True)
        return [part.reshape((*free.shape[:-1], *site.free_shape)) for site, part in pairs]
