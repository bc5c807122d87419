"""Keep mistakes in the data out of a likelihood, which one of them could wreck, and name them."""

import torch
from torch import Tensor

from ...likelihood.joint import INCALCULABLE
from ...likelihood.marginal import Marginal
from ...model.study import Study
from ...settings import SETTINGS
from ..notices import Notices, listed

_GAP = 1.5


def mistakes(marginal: Marginal, study: Study, notices: Notices) -> Tensor:
    """``(N, T, D)``: the values to leave out, judged from a fit that they could not pull far."""
    joint, local, count = marginal.joint, marginal.local, len(marginal.joint)
    units = marginal.weights[0].view(-1, count).argmax(0) * count + torch.arange(count)
    deficit = joint.read(local.point[:, None], marginal.shared, parts=True)["deficit"][units, 0]
    trusted = joint.trusted.cpu()
    # A value whose likelihood cannot be computed at all is no mistake that can be left out.
    wild = ((deficit > SETTINGS.wild_deficit) & (deficit < INCALCULABLE / 2)).view(trusted.shape)
    centre = marginal.family.prior(joint)[0].base.merged().mean[:, 0].expand(len(local.point), -1)
    points = local.point - torch.nn.functional.pad(centre, (0, joint.size - joint.width))
    measured = trusted.sum((1, 2))
    distance = _distances(points[units], local.root[units].square().sum(2), measured > 0)
    named, far = (_isolated(distance, limit) for limit in SETTINGS.odd_subject)
    far |= (2 * wild.sum((1, 2)) > measured) & (measured > 2)
    few = max(1, SETTINGS.odd_share * count) * (count >= SETTINGS.odd_among)
    if not 0 < int(far.sum()) <= few:
        far = torch.zeros_like(far)
    if far.any():
        notices.say(
            "odd",
            f"Subject(s) {_names(study, far)} are far from all the others, and are left out of the "
            "likelihood. Check their units, doses and covariates.",
        )
    elif 0 < int(named.sum()) <= few:
        notices.say(
            "odd",
            f"Subject(s) {_names(study, named)} are far from all the others, and widen the "
            "population. Check their units, doses and covariates.",
        )
    wild &= ~far[:, None, None]
    if int(wild.sum()) > SETTINGS.few_wild:
        wild = _beyond_the_tail(wild, deficit.view(wild.shape), int(measured.sum()), notices)
    if wild.any():
        places = wild.nonzero()[deficit.view(wild.shape)[wild].argsort(descending=True)].tolist()
        values = [f"{float(study.observed[tuple(place)]):g}" for place in places[:12]]
        pairs = zip(values[1:], places[1:], strict=False)
        others = [f"{value} of subject {study.subject(place[0])}" for value, place in pairs]
        notices.say(
            "wild",
            f"{study.locate(*places[0])}, {values[0]}, is far from the "
            "model and is clipped: it is left out of the likelihood"
            + f", as are {len(places) - 1} other value(s): {listed(others)}" * bool(others)
            + ". Check it for a typing or unit error.",
        )
    return (wild | far[:, None, None]).to(joint.trusted.device)


def _beyond_the_tail(wild: Tensor, deficit: Tensor, measured: int, notices: Notices) -> Tensor:
    """Of many wild values, those that a gap parts from the rest. The others are the noise's own."""
    within = deficit.masked_fill(deficit > SETTINGS.wild_deficit, 0).max()
    ordered = torch.cat([within[None], deficit[wild].sort().values])
    gaps = (ordered[1:] > _GAP**2 * ordered[:-1]).nonzero()
    apart = wild & (deficit > ordered[gaps[0, 0] if len(gaps) else -1])
    apart &= int(apart.sum()) <= SETTINGS.wild_share * measured
    if kept := int((wild & ~apart).sum()):
        notices.say(
            "tails",
            f"{kept} values are over 8 SDs of the noise from the model: too many for mistakes, so "
            "they are kept, and they pull the fit. Look for a missing-value code, or use noise "
            "with heavier tails, such as StudentT.",
        )
    return apart


def _isolated(distance: Tensor, limit: float) -> Tensor:
    """Beyond the limit, and half as far again as anyone within it: a long tail has no such gap."""
    beyond = distance > limit
    return beyond & (distance > _GAP * distance.masked_fill(beyond, 0).max())


def _distances(points: Tensor, variances: Tensor, present: Tensor) -> Tensor:
    """How far each subject is from the bulk, in its SDs, along the site where it is farthest."""
    if not points.shape[1]:
        return points.new_zeros(len(points))
    offset = (points - points[present].median(0).values).abs() * present[:, None]
    bulk = (offset <= 6 * offset[present].median(0).values) & present[:, None]
    # Modes are shrunk, so their posteriors' variance counts as spread too.
    spread = ((offset.square() + variances) * bulk).sum(0) / (bulk.sum(0) - 1).clamp(min=1)
    return (offset / spread.sqrt()).amax(1)


def _names(study: Study, flags: Tensor) -> str:
    return listed(map(study.subject, flags.nonzero()[:11, 0].tolist()))
