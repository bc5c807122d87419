"""Read one run of a model: what it measures, predicts and makes likely, subject by subject."""

import pyro.distributions as dist
import torch
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import Distribution, Independent

from ..infer.observations import Observation, read_observation
from ..infer.observe import Measured
from ..infer.plates import Message, frame_of, is_latent, is_measurement
from ..infer.study import Study, join
from ..infer.supports import Support


def _core(fn: Distribution) -> Distribution:
    while isinstance(fn, Independent | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def is_parameter(site: Message) -> bool:
    """Under a design, `observe` makes a latent site too."""
    return is_latent(site) and not isinstance(_core(site["fn"]), Measured)


def is_positive(support: Support | None) -> bool:
    if support is None or not support["kind"].startswith("greater_than"):
        return False
    return not torch.as_tensor(support["bounds"][0]).any()


def nodes(trace: Trace) -> dict[str, Message]:
    return trace.nodes


def measured_sites(trace: Trace) -> list[Message]:
    return [
        site
        for site in trace.nodes.values()
        if is_measurement(site) or (is_latent(site) and not is_parameter(site))
    ]


def subject_first(site: Message, plate: str, value: Tensor) -> Tensor:
    """A tensor shaped like the site's value, as ``(N, ...)`` without the plates' unit axes."""
    frame, event = frame_of(site, plate), site["fn"].event_shape
    assert frame is not None and frame.dim is not None
    value = value.movedim(frame.dim - len(event), 0)
    batch = [size for size in value.shape[1 : value.dim() - len(event)] if size > 1]
    return value.reshape(frame.size, *batch, *event)


def observations(trace: Trace, plate: str) -> list[Observation]:
    return [read_observation(site, plate, ()) for site in measured_sites(trace)]


def moment(trace: Trace, plate: str, name: str) -> Tensor:
    """The ``"mean"`` or ``"variance"`` of every measurement, ``(N, T, D)`` over all sites."""
    parts = []
    for site in measured_sites(trace):
        fn = _core(site["fn"])
        base = fn.expanded_base() if isinstance(fn, Measured) else fn
        value = _moment_of(base, name).reshape(site["fn"].shape())
        point = dist.Delta(value, event_dim=len(site["fn"].event_shape))
        parts.append(read_observation({**site, "fn": point}, plate, ()).simulated[0])
    return join(parts)


def _moment_of(base: Distribution, name: str) -> Tensor:
    """A distribution without finite moments, such as a Cauchy, gets those of its central draws."""
    if getattr(base, "df", torch.tensor(3)).min() > 2 and not isinstance(base, dist.Cauchy):
        try:
            return getattr(base, name)
        except NotImplementedError:
            pass
    draws = (base.rsample if base.has_rsample else base.sample)((64,))
    central = draws.sort(0).values[8:-8]
    # Normal draws that are trimmed so keep 37% of their variance.
    return central.mean(0) if name == "mean" else central.var(0) / 0.37


def failures(trace: Trace, plate: str) -> Tensor:
    """``(N,)``: the subjects for which a solver gave up."""
    size = nodes(trace)[plate]["fn"].size
    failed = torch.zeros(size, dtype=torch.bool, device=measured_sites(trace)[0]["value"].device)
    for report in vars(trace)["solutions"]:
        aligned = report.failed.shape[-1:] == (size,) or report.failed.numel() == size
        failed |= report.failed.reshape(-1, size if aligned else 1).any(0)
    return failed


def log_density(sites: list[Message], plate: str) -> Tensor:
    """``(N,)`` in float64, summed over the sites, and ``-inf`` where it is not a number."""
    parts = []
    for site in sites:
        frame = frame_of(site, plate)
        assert frame is not None and frame.dim is not None
        terms = site["fn"].log_prob(site["value"])
        if not site["is_observed"]:
            terms = torch.where(site["fn"].support.check(site["value"]), terms, -torch.inf)
        if site["mask"] is not None:
            terms = torch.where(torch.as_tensor(site["mask"], device=terms.device), terms, 0.0)
        parts.append(terms.movedim(frame.dim, 0).reshape(frame.size, -1).double().sum(1))
    return torch.stack(parts).sum(0).nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def log_likelihood(trace: Trace, plate: str) -> Tensor:
    terms = log_density(measured_sites(trace), plate)
    return terms.masked_fill(failures(trace, plate), -torch.inf)


def channels_of(study: Study) -> tuple[tuple[str, ...], list[int]]:
    """The name of each output channel, and its column in the joined sites, in the data's order."""
    names = []
    for site in study.sites:
        count = site.simulated.shape[-1]
        unnamed = [site.name] if count == 1 else [f"{site.name}[{i}]" for i in range(count)]
        generic = not site.channels or site.channels in (("y",), _numbered(count))
        names += unnamed if generic else list(site.channels)
    known = () if study.data is None else study.data.channels
    if sorted(known) == sorted(names):
        return known, [names.index(name) for name in known]
    return tuple(names), list(range(len(names)))


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"y{index}" for index in range(count))


def measured_mask(study: Study) -> Tensor:
    """``(N, T, D)``: what was measured. With a stopping rule ``study.mask`` is only the plan."""
    return study.mask & before_stop(study.mask, study.last)


def before_stop(mask: Tensor, last: Tensor | None) -> Tensor:
    if last is None:
        return torch.ones_like(mask)
    return torch.arange(mask.shape[-2], device=mask.device)[:, None] <= last
