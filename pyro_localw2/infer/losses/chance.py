"""A simulator's own random numbers: draws that fail by chance, and a seed that never changes."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from pyro import poutine
from torch import Tensor

from ..._process import seeded
from ...model.bound import BoundModel
from ...model.run import Simulation, Values

_PATIENCE, _TRIED = 5, 16


def rerun_failed(
    bound: BoundModel, shared: Mapping[str, Tensor], own: Values, first: Simulation, seen: bool
) -> Simulation:
    """Run the failed ones of the ``(K * N, ...)`` draws again, for as long as that mends some.

    A failure by chance says nothing of a draw, and its penalty would drown what the others say.
    Until one has been ``seen``, a single try in vain is enough.
    """
    if not bound.divisible or first.failures in (0, first.failed.numel()):
        return first
    values, failed = first.values.flatten(0, 1), first.failed.flatten().clone()
    last, vain = None if first.last is None else first.last.flatten(0, 1), 0
    while failed.any() and vain < (_PATIENCE if seen else 1):
        draws, vain = failed.nonzero()[:, 0], vain + 1
        twice = draws.repeat(2) if len(draws) == 1 else draws  # a lone subject may be squeezed
        with suppress(Exception):
            run = bound.on(twice % len(bound)).run(shared, {k: x[twice] for k, x in own.items()})
            again = Simulation.of(run.outcomes(), [run])
            if len(solved := (~again.failed[0, : len(draws)]).nonzero()[:, 0]):
                values = values.index_put((draws[solved],), again.values[0, solved])
                if last is not None and again.last is not None:
                    last = last.index_put((draws[solved],), again.last[0, solved])
                failed[draws[solved]], vain, seen = False, 0, True
    shape = first.failed.shape
    last = None if last is None else last.unflatten(0, shape)
    return Simulation(values.unflatten(0, shape), failed.view(shape), last, first.runs)


@torch.no_grad()
def check_seeding(bound: BoundModel) -> None:
    """Refuse noise that differs between two copies of a subject, and never between two runs."""
    if not bound.divisible:
        return
    plain = bound.plain
    rows = torch.linspace(0, min(len(bound), plain.subjects) - 1, _TRIED).long().repeat(2)
    shared = {x["name"]: x["value"] for x in plain.latent(per_subject=False)}
    own = {x["name"]: plain.value_of(x)[0, rows] for x in plain.latent(per_subject=True)}

    def centres(seed: int) -> Tensor:
        with seeded(seed), poutine.block():
            sites = bound.on(rows).run(shared, own).sites
        return torch.cat([x.gaps()[0][0].flatten(1) for x in sites], 1).nan_to_num()

    fixed = False
    with suppress(Exception):
        first = centres(0)
        one, copy = first.chunk(2)
        alike = torch.allclose(one, copy, rtol=1e-3, atol=1e-4 * float(first.abs().max()))
        fixed = not alike and first.equal(centres(1))
    if fixed:
        raise ValueError(
            "The model draws the same random numbers in every run, as after default_rng(0) or "
            "seed(0) inside it, so its simulations cannot stand for new studies. Leave that seed "
            "out, or take it from np.random.randint(2**31), which fit(seed=...) makes repeatable. "
            "If it tells subjects apart by their position instead, give the data a covariate."
        )
