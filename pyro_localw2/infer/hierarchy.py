"""Keep hierarchical models from failing silently."""

import torch
from torch import Tensor

from .params import weights_in
from .plates import Message, frame_of, is_latent
from .sites import Survey, by_subject
from .supports import describe_support


def check_priors(found: Survey, conditional: bool) -> None:
    """Refuse a prior that says something which one population for all subjects cannot keep."""
    leaves = [site["value"] for site in found.trace.nodes.values() if is_latent(site)]
    leaves += weights_in(found.trace)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    for described in found.sites:
        site, name = found.trace.nodes[described.name], described.name
        support = describe_support(site["fn"].support) or {"bounds": []}
        bounds = [x for x in support["bounds"] if isinstance(x, Tensor)]
        if any(x.requires_grad for x in bounds) or any(
            described.per_subject
            and _varies(by_subject(site, found.plate, x.expand(site["fn"].shape())))
            for x in bounds
        ):
            raise ValueError(
                f"The support of site {name!r} depends on another site or on the subject. Sample "
                f"a fraction instead, as in {name} = low + (high - low) * pyro.sample('fraction', "
                f"dist.Uniform(0, 1)), or pass keep_prior=[{name!r}]."
            )
        if described.per_subject and not conditional and _differs(site, found.plate, leaves):
            raise ValueError(
                f"The prior of site {name!r} differs between subjects, as with a covariate, "
                "but the guide would replace it with one population for all. Move the covariate "
                f"out of the prior, as in {name} = pyro.sample('{name}_base', prior) * torch.exp("
                f"effect * covariate); or pass keep_prior=[{name!r}] to fit the model's own "
                "distribution; or pass covariates=[...] to learn the dependence."
            )


def _varies(values: Tensor) -> bool:
    return not torch.allclose(values, values[:1], rtol=1e-4, atol=0, equal_nan=True)


def _differs(site: Message, plate: str, leaves: list[Tensor]) -> bool:
    """Whether the prior varies by subject now, or would once a coefficient left zero."""
    frame = frame_of(site, plate)
    assert frame is not None
    with torch.enable_grad():
        terms = site["fn"].log_prob(site["value"]).movedim(frame.dim, 0)
        terms = terms.reshape(len(terms), -1).sum(1)
        if not torch.allclose(terms, terms[:1], rtol=1e-4, atol=1e-5):
            return True
        if not terms.requires_grad:
            return False
        weights = torch.rand_like(terms) ** 8

        def slopes(weights: Tensor) -> Tensor:
            grads = torch.autograd.grad(
                terms, leaves, weights / weights.sum(), retain_graph=True, materialize_grads=True
            )
            return torch.cat([grad.flatten() for grad in grads])

        return not torch.allclose(slopes(weights), slopes(1 - weights), rtol=1e-3, atol=1e-5)


def inspect_gradients(
    simulated: Tensor, own: dict[str, Tensor], shared: dict[str, Tensor], priors: list[Tensor]
) -> tuple[list[str], list[str]]:
    """The sites that get no gradient, and the shared ones that a population can stand in for.

    In ``k = exp(mu + tau * eta)`` a change of ``mu`` or ``tau`` acts on the simulation exactly as
    a shift or a stretch of ``eta`` does. So along random directions of the simulation, the
    gradient of such a shared site is a fixed mix of the gradients of those moves.
    """
    values = [*own.values(), *shared.values()]
    if not values or not simulated.requires_grad:
        return [*own, *shared], []
    scalars = [name for name, value in shared.items() if value.numel() == 1]
    plain = [name for name, value in own.items() if value.numel() == simulated.shape[:2].numel()]
    probes = 2 * len(plain) + 6 if scalars and len(plain) <= 16 else 1
    size = simulated.detach().abs().amax((-1, -2), keepdim=True).clamp(min=1e-30)
    rows = []
    for _ in range(probes):
        direction = torch.randn_like(simulated) / size
        grads = torch.autograd.grad(
            simulated, values, direction, retain_graph=True, materialize_grads=True
        )
        rows.append(
            {name: g.double().nan_to_num() for name, g in zip([*own, *shared], grads, strict=True)}
        )
    idle = [name for name, grad in rows[0].items() if not grad.any()]
    scalars = [name for name in scalars if name not in idle]
    if priors := [prior for prior in priors if prior.requires_grad]:
        # A hyperparameter is trained through the prior that it appears in.
        used = torch.autograd.grad(priors, values, retain_graph=True, allow_unused=True)
        hyper = [name for name, g in zip([*own, *shared], used, strict=True) if g is not None]
        idle = [name for name in idle if name not in hyper]
    if probes == 1 or not plain:
        return idle, []
    moves = torch.stack(
        [torch.cat([_moves(own[name], row[name]) for name in plain]) for row in rows]
    )
    moves = (moves / moves.norm(dim=0).clamp(min=1e-300)).cpu()
    confounded = []
    for name in scalars:
        target = torch.stack([row[name].reshape(1) for row in rows]).cpu()
        mix = torch.linalg.lstsq(moves, target, driver="gelsd", rcond=1e-6).solution
        if (moves @ mix - target).norm() < 1e-4 * target.norm():
            confounded.append(name)
    return idle, confounded


def _moves(value: Tensor, grad: Tensor) -> Tensor:
    """The gradients of a shift and of a stretch of a population, on the log scale if positive."""
    value = value.detach().double()
    if value.min() > 0:
        grad, value = grad * value, value.log()
    return torch.stack([grad.sum(), (grad * value).sum()])
