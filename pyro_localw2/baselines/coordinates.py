"""A model's continuous sites as one unconstrained vector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..infer.sites import Site
from ..infer.supports import transform_onto


class Coordinates:
    """``free`` values are unconstrained; ``standard`` ones are those in SDs of the priors."""

    def __init__(self, sites: Sequence[Site], like: Tensor) -> None:
        self.sites = list(sites)
        self.loc = like.new_tensor([x for site in sites for x in site.loc])
        self.scale = like.new_tensor([x for site in sites for x in site.scale])
        self._transforms = [transform_onto(site.support, like) for site in sites]

    def __len__(self) -> int:
        return len(self.loc)

    def free(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.loc, self.scale, standard)

    def standard(self, free: Tensor) -> Tensor:
        return (free - self.loc) / self.scale

    def constrain(self, free: Tensor) -> dict[str, Tensor]:
        """Each site's ``(..., *shape)`` values, from ``(..., len(self))``."""
        parts = zip(self.sites, self._transforms, self._split(free), strict=True)
        return {site.name: onto(part) for site, onto, part in parts}

    def log_volume(self, free: Tensor, values: dict[str, Tensor]) -> Tensor:
        """The log Jacobian of `constrain`, summed over everything."""
        total = free.new_zeros(())
        for site, onto, part in zip(self.sites, self._transforms, self._split(free), strict=True):
            total = total + onto.log_abs_det_jacobian(part, values[site.name]).sum()
        return total

    def _split(self, free: Tensor) -> list[Tensor]:
        parts = free.split([len(site.loc) for site in self.sites], -1) if self.sites else ()
        pairs = zip(self.sites, parts, strict=True)
        return [part.reshape((*free.shape[:-1], *site.free_shape)) for site, part in pairs]
