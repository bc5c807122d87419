"""A Gaussian site in its standard form, ``value = link(location + scale * eta)``.

A run that is given values of ``eta(k)`` has that as its latent site, and ``k`` follows from it with
the location and the scale that the model gives, whatever covariates or shared values they hold.
"""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, LogNormal, MultivariateNormal, Normal

from .observations import unwrapped
from .outcomes import class_probabilities
from .plates import Message


def eta_of(name: str) -> str:
    return f"eta({name})"


def is_gaussian(fn: Distribution) -> bool:
    """In unconstrained space."""
    return isinstance(unwrapped(fn), Normal | LogNormal | MultivariateNormal)


def has_eta(fn: Distribution) -> bool:
    """Whether it can follow from a standard Normal, as a class does by its quantiles."""
    return is_gaussian(fn) or class_probabilities(unwrapped(fn)) is not None


def standard_site(site: Message) -> Message:
    """The site ``eta``, in the same plates, and as yet without a value."""
    fn, like = site["fn"], unwrapped(site["fn"]).mean
    zeros = torch.zeros(fn.shape(), dtype=like.dtype, device=like.device)
    standard = dist.Normal(zeros, 1.0).to_event(len(fn.event_shape))
    return {**site, "name": eta_of(site["name"]), "fn": standard, "infer": dict(site["infer"])}


def follow(site: Message, eta: Tensor) -> None:
    """Make the site a deterministic function of its ``eta``."""
    base = unwrapped(site["fn"])
    if (shares := class_probabilities(base)) is not None:
        value = (torch.special.ndtr(eta)[..., None] > shares.cumsum(-1)[..., :-1]).sum(-1)
        value = value.to(shares) if isinstance(base, Bernoulli) else value
    elif isinstance(base, MultivariateNormal):
        value = base.loc + (base.scale_tril * eta[..., None, :]).sum(-1)
    else:
        assert isinstance(base, Normal | LogNormal)
        value = base.loc + base.scale * eta
    marks = {**site["infer"], "_deterministic": True, "decentred": True}
    value = value.exp() if isinstance(base, LogNormal) else value
    site.update(value=value, is_observed=True, infer=marks)
