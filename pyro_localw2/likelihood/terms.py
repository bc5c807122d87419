"""What one run of a model adds to each subject's log density. Both routes read it here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from pyro.distributions import Unit
from torch import Tensor
from torch.distributions import LogNormal, constraints

from ..model.observations import Observation
from ..model.outcomes import class_probabilities
from ..model.plates import Message, frame_of
from ..model.run import Run
from ..settings import SETTINGS

INCALCULABLE = 1e30
"""The deficit of a value whose log density is not a number."""
_LEAST = -500.0
"""The broad component's log density there, so that a search can go on around it."""


class Broad(NamedTuple):
    """The noise's broad component, in which mistyped values fall: a wide Cauchy, to a power.

    A search takes a higher power, whose pull leads on to a mode that fits all the values.
    """

    share: float = 0.0
    power: float = 1.0


WHILE_SEARCHING = Broad(SETTINGS.broad_share, 4.0)


class Columns(NamedTuple):
    """``(K, N, T, L)``: a column for each channel, or for an axis of its information.

    The information of a change is ``weight * ((d gap / scale)**2 + 2 * (d log scale)**2)``.
    """

    gap: Tensor
    scale: Tensor
    weight: Tensor
    deficit: Tensor
    """How many nats more the value would have at the centre of its distribution."""


def unsupported(site: Observation) -> Tensor:
    """``(N, T, D)``: values that no parameters could make, as a 0 under log-normal noise."""
    positive = site.base.support is constraints.positive
    return site.measured & (site.recorded <= 0) & positive


def subject_weights(run: Run) -> Tensor:
    """``(N,)``: how often each subject counts, which `poutine.scale` around its sites says."""
    sites = run.latent(per_subject=True)
    if not sites:
        return torch.ones(run.subjects, dtype=torch.float64)
    site, event = sites[0], len(sites[0]["fn"].event_shape)
    scale = _scale(run, site).expand(site["value"].shape[: site["value"].dim() - event])
    return run.by_subject(site, scale, 0)[0, :, 0].double()


def _scale(run: Run, site: Message) -> Tensor:
    """A scale around the whole model, as for an ELBO per observation, is no weight."""
    whole = next((x["scale"] for x in run.latent(per_subject=False)), 1.0)
    return torch.as_tensor(site["scale"]) / torch.as_tensor(whole).mean()


def _is_scaled(site: Message) -> bool:
    return isinstance(site["scale"], Tensor) or site["scale"] != 1


def _relative(run: Run, scale: Tensor) -> Tensor:
    """A ``(K, N, ...)`` scale, beyond the subject's own weight."""
    weights = subject_weights(run).to(scale).view(-1, *[1] * (scale.dim() - 2))
    return torch.where(weights > 0, scale / weights, 1.0)


def value_terms(
    run: Run,
    site: Observation,
    broad: Tensor | None,
    described: bool,
    filtered: Sequence[Tensor] | None = None,
) -> tuple[Tensor, list[Columns]]:
    """Each value's log density, and if it is ``described`` its columns and those of any axes.

    With the fields of a ``broad`` component ``q``, the noise is ``(1 - share) p + share q``.
    A filter's gaps, scales and terms replace the site's own.
    """
    terms, columns = site.log_terms() if filtered is None else filtered[2], []
    classes = class_probabilities(site.base) is not None  # a rare class is no mistake
    if described or (broad is not None and not classes):
        gap, scale = site.gaps() if filtered is None else filtered[:2]
        peak = -scale.log() - math.log(2 * math.pi) / 2
        peak = peak - site.recorded.log() if isinstance(site.base, LogNormal) else peak
        z, weight, sides = gap / scale, torch.ones_like(gap), []
        for limit, sign in ((site.lower, 1), (site.upper, -1)):
            if limit is not None:
                sides.append((censored := sign * site.recorded <= sign * limit, sign))
                peak = peak.masked_fill(censored, 0.0)
                weight = torch.where(censored, torch.special.ndtr(sign * z + 0.5), weight)
        deficit = (peak - terms).nan_to_num(INCALCULABLE, INCALCULABLE, 0)
        if broad is not None and not classes:
            wide = _cauchy(site, z, peak, sides, broad[1]) + broad[0].log()
            narrow = terms.nan_to_num(-1e30, -1e30, -1e30) + (-broad[0]).log1p()
            mixed = torch.logaddexp(narrow, wide)
            terms = torch.where(scale.isinf(), terms, mixed)
        if described:
            # Under heavy tails a far value pulls less than a Normal one, and tells less.
            weight = weight * (((peak - terms).relu() + 2) / (z.square() / 2 + 2)).clamp(max=1)
            if classes:
                deficit, weight = 0 * weight, torch.full_like(weight, filtered is not None)
            columns = [Columns(gap, scale, weight, deficit.masked_fill(scale.isinf(), 0.0))]
    if described and filtered is None and (axes := site.information_axes()) is not None:
        ones = torch.ones_like(terms)
        columns += [Columns(x, ones, ones, 0 * ones) for x in axes.unbind(-1)]
    if _is_scaled(node := run.nodes[site.name]):
        scale = _scale(run, node).reshape(*_scale(run, node).shape, *[1] * node["fn"].event_dim)
        scale = _relative(run, site.tidy(scale.expand(site.lead + site.value.shape)))
        terms, columns = terms * scale, [x._replace(weight=x.weight * scale) for x in columns]
    counted, otherwise = site.measured, torch.zeros(())
    if (outside := unsupported(site)).any():  # a mistake, anywhere in the range of the others
        size = site.recorded.masked_fill(~counted, 0).abs().amax((1, 2), keepdim=True)
        otherwise = (SETTINGS.broad_share / torch.where(size > 0, size, 1.0)).log() * outside
        counted = counted & ~outside
    columns = [
        x._replace(**{k: torch.where(counted, getattr(x, k), 0.0) for k in ("weight", "deficit")})
        for x in columns
    ]
    return torch.where(counted, terms, otherwise), columns


def _cauchy(
    site: Observation, z: Tensor, peak: Tensor, sides: list[tuple[Tensor, int]], power: Tensor
) -> Tensor:
    width = SETTINGS.broad_noise
    terms = (
        peak + math.log(math.sqrt(2 / math.pi) / width) - power * (1 + (z / width).square()).log()
    )
    for censored, sign in sides:
        tail = torch.atan2(torch.full_like(z, width), sign * z) / math.pi
        terms = torch.where(censored, tail.log(), terms)
    return terms.nan_to_num(_LEAST, _LEAST, _LEAST)


def factors(run: Run) -> list[Message]:
    return [x for x in run.nodes.values() if isinstance(x.get("fn"), Unit)]


def other_terms(run: Run, drawn: Sequence[str], subjects: float) -> list[Tensor]:
    """``(K, N)``: of each ``pyro.factor``, and of the sites that are ``drawn`` from the model.

    A factor outside the plate is shared among all the study's ``subjects``.
    """
    terms = []
    for site in [*factors(run), *(run.nodes[name] for name in drawn)]:
        fn = site["fn"]
        term = fn.log_factor if isinstance(fn, Unit) else fn.log_prob(site["value"])
        term = term if site["mask"] is None else torch.where(torch.as_tensor(site["mask"]), term, 0)
        term = term * _scale(run, site) if _is_scaled(site) else term
        if frame_of(site, run.plate):
            term = term.expand(torch.broadcast_shapes(run.outer, term.shape))
            term = run.by_subject(site, term, 0).sum(2)
            terms.append(_relative(run, term) if _is_scaled(site) else term)
        elif term.shape[-1:] == (run.subjects,):  # a term for each subject, after the plate
            terms.append(term.reshape(-1, run.subjects))
        else:
            terms.append(term.sum().expand(1, run.subjects) / subjects)
    return terms


def wrong_stop(site: Observation) -> Tensor | None:
    """A rule on the measurements is ignorable, but one on the states says when a draw must end."""
    if not isinstance(site.until, Tensor) or site.stops is None:
        return None
    wrong = (site.stops.simulated > site.stops.observed).all(-1)[..., 0]
    early = (site.stops.simulated < site.stops.observed.amax(-1, keepdim=True)).any(-1)[..., 0]
    return -SETTINGS.wrong_stop * ((wrong | early) & site.measured.flatten(1).any(1))
