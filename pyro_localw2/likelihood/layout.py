"""Where each of a subject's sites is in a point, and its combinations of classes."""

import math
from itertools import product

import numpy as np
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Binomial

from ..model.bound import BoundModel
from ..model.coordinates import Coordinates
from ..model.decentring import is_gaussian, standard_site
from ..model.plates import Message
from ..model.run import Values
from ..model.sites import Site, describe
from ..model.supports import describe_support
from ..population.population import Population
from ..settings import SETTINGS
from .applicability import OutOfReach


class Layout:
    """A point has the populations' ``width`` coordinates, and then those of the kept sites.

    The kept ones up to ``normal`` are the etas of Gaussian sites, and so standard Normal. The rest,
    and the kept classes, are ``drawn``: their density is a term of the model's.

    Attributes:
        labels: ``(C, ...)``, the classes of each combination: the populations', then the model's.
        centred: The kept sites that their etas stand for.
    """

    def __init__(self, bound: BoundModel, populations: list[Population], fixed: Values) -> None:
        self.populations = populations
        owned = {name for each in populations for name in each.sites}
        with torch.enable_grad(), poutine.block():
            shared = {k: x for each in populations for k, x in each.shared_values().items()}
            own = {k: x for each in populations for k, x in _typical(each, bound).items()}
            run = bound.run(fixed | shared, own)
        for site in run.sites:
            bounds = (describe_support(site.base.support) or {"bounds": []})["bounds"]
            moving = any(isinstance(x, Tensor) and x.dim() for x in bounds)
            if moving and not isinstance(site.base, Binomial):
                raise OutOfReach(f"the likelihood of site {site.name!r} has an edge that moves")
        kept = [x for x in run.latent(True) if x["name"] not in owned]
        self.centred = [x["name"] for x in kept if is_gaussian(x["fn"])]
        etas = [describe(standard_site(run.nodes[name]), bound.plate) for name in self.centred]
        others = [_described(x, bound.plate) for x in kept if not is_gaussian(x["fn"])]
        self.drawn = [site.name for site in others]
        like = run.sites[0].simulated.detach()
        self.etas = Coordinates(etas, like)
        self.others = Coordinates([site for site in others if not site.discrete], like)
        self.width = sum(each.width for each in populations)
        self.normal = self.width + len(self.etas)
        self.size = self.normal + len(self.others)
        self.discrete = [x for each in populations for x in each.discrete]
        self.discrete += [site for site in others if site.discrete]
        counts = [x.free_shape[-1] for x in self.discrete for _ in range(math.prod(x.shape))]
        if math.prod(counts) > SETTINGS.most_classes:
            raise OutOfReach(f"a subject's discrete sites have {math.prod(counts)} combinations")
        self.labels = np.array([*product(*map(range, counts))], np.int64)

    def values(self, points: Tensor, combinations: np.ndarray) -> tuple[Values, Tensor | float]:
        """The sites at ``(K, R, d)`` points in ``(1 or K, R)`` combinations; the log Jacobian."""
        frames = [*(x.coordinates[0] for x in self.populations), self.etas, self.others]
        values, volume = Values(), None
        for frame, part in zip(frames, points.split([*map(len, frames)], -1), strict=True):
            if len(frame):
                values |= (own := frame.constrain(free := frame.free(part)))
                if frame is self.others:
                    volume = frame.log_volume(free, own) + frame.scale.log().sum().item()
        labels = torch.from_numpy(self.labels[combinations]).expand(*points.shape[:2], -1)
        sizes, like = [math.prod(site.shape) for site in self.discrete], self.etas.loc
        for site, label in zip(self.discrete, labels.split(sizes or [0], -1), strict=False):
            dtype = like.dtype if site.support["kind"] == "bernoulli" else torch.long
            values[site.name] = label.reshape(*label.shape[:2], *site.shape).to(like.device, dtype)
        return values, 0.0 if volume is None else volume


def _typical(population: Population, bound: BoundModel) -> Values:
    return population.constrain(population.loc.new_zeros(1, len(bound), population.width))


def _described(site: Message, plate: str) -> Site:
    fn, support = site["fn"], describe_support(site["fn"].support)
    bounds = [x for x in (support or {"bounds": []})["bounds"] if isinstance(x, Tensor)]
    if any(x.requires_grad or (x != x[:1]).any() for x in map(torch.atleast_1d, bounds)):
        raise OutOfReach(f"the support of site {site['name']!r} is not the same for everyone")
    try:
        return describe(site, plate)
    except ValueError:
        raise OutOfReach(
            f"site {site['name']!r}, a {type(fn).__name__}, can be neither enumerated nor moved"
        ) from None
