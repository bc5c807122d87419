"""Read off a model what its populations do not hold, so that a fit can do without it."""

from copy import deepcopy

import pyro
import torch

from ..model.bound import BoundModel, as_far_as
from ..model.decentring import has_eta
from ..model.observations import unwrapped
from ..model.outcomes import class_probabilities
from ..model.params import belongs_to_module
from ..model.plates import Message, frame_of, is_occasion
from ..model.run import Model, Run, Source, Values
from ..model.supports import Support, describe_support
from ..model.survey import survey
from ..population.learned import Learned, even_values
from ..population.population import Population
from ..settings import SETTINGS

TABLE_ROWS = 10_000
_MOST_RUNS = 400
_LARGEST_DERIVED = 8


@torch.no_grad()
def learn(
    model: Model,
    populations: list[Population],
    bound: BoundModel,
    shared: Values,
    own: Source | None,
    broad: float = 0.0,
) -> Learned:
    """A copy of the populations, with the model's params and the sites that only it can draw.

    These are the sites in ``keep_prior``, those of Pyro's own guides, and deterministic ones that
    follow from a subject's parameters alone, and so carry none of its data.
    """
    run, store = bound.run(shared, own), pyro.get_param_store()
    sites = {name: site for each in populations for name, site in each.sites.items()}
    roles = {name: "population" if x.per_subject else "shared" for name, x in sites.items()}
    supports: dict[str, Support | None] = {}
    for site in run.latent(False) + run.latent(True):
        if site["name"] in sites or is_occasion(site):
            continue
        roles[site["name"]] = "population" if frame_of(site, run.plate) else "shared"
        supports[site["name"]] = describe_support(site["fn"].support)
        if (probs := class_probabilities(unwrapped(site["fn"]))) is not None:
            supports[site["name"]] = {"kind": "classes", "bounds": [0, probs.shape[-1] - 1]}
    if candidates := [x["name"] for x in run.nodes.values() if _may_be_derived(x, run.subjects)]:
        given = model, bound.subjects.args, bound.kwargs, run.plate
        alike = survey(*given, lambda x: x["name"] in sites, sites).nodes
        for name in candidates:
            decentred = alike[name]["infer"].get("decentred")
            if decentred or torch.allclose(
                alike[name]["value"], alike[name]["value"][:1], rtol=1e-5, atol=0
            ):
                roles[name] = "derived"
    direct = None if own is None else populations
    table = tabulate(bound, shared, direct, roles, TABLE_ROWS) if len(roles) > len(sites) else {}
    params, weights = {}, [x for population in populations for x in population.parameters()]
    for name, site in run.nodes.items():
        if site["type"] != "param" or name not in store or any(store[name] is x for x in weights):
            continue
        params[name] = store[name].detach().clone()
        if params[name].numel() <= SETTINGS.most_shared and not belongs_to_module(
            name, store[name]
        ):
            roles[name] = "shared"
            supports[name] = describe_support(store.get_state()["constraints"][name])
    data = bound.subjects.table
    start = None if data is None or data.start.dim() else float(data.start)
    plain = {name: _plain(x) for name, x in supports.items() if x is not None}
    return Learned(deepcopy(populations), params, table, roles, run.plate, plain, start, broad)


def tabulate(
    bound: BoundModel,
    shared: Values,
    own: list[Population] | Source | Values | None,
    roles: dict[str, str],
    rows: int,
) -> Values:
    """Joint draws of the per-subject sites in ``roles``, and the median of other guides' sites.

    Populations as ``own`` are drawn evenly. With None, the bound model has its guide within it.
    """
    nodes = bound.plain.nodes
    names = [name for name in nodes if name in roles and roles[name] != "shared"]

    def read(run: Run) -> Values:
        by_name = {name: _value(bound, run, name) for name in names}
        for site in (x for x in run.latent(False) if x["name"] not in shared):
            shape = bound.plain.nodes[site["name"]]["value"].shape
            value = site["value"].reshape(-1, 1, *shape)
            by_name[site["name"]] = value.expand(run.copies, run.subjects, *shape)
        return by_name

    if 2 * len(bound) > rows and bound.divisible:
        bound = bound.on(torch.randperm(len(bound))[: rows // 2])
    count = max(2, rows // len(bound) // 2 * 2)
    count = count if bound.batchable or bound.divisible else min(count, _MOST_RUNS)
    if isinstance(own, list):
        owned = [name for population in own for name in population.sites]
        kept = [x for x in names if roles[x] == "population" and x not in owned]
        own = even_values(own, bound, count, [x for x in kept if has_eta(nodes[x]["fn"])])
        spoken = {*names, *(x["name"] for x in bound.plain.latent(False))} & {*roles}
        bound = as_far_as(bound, [*spoken])
    drawn = {name: x.flatten(0, 1) for name, x in bound.map(read, shared, own, count).items()}
    order = torch.randperm(count * len(bound))
    return {
        name: x.median(0, keepdim=True).values if roles[name] == "shared" else x[order]
        for name, x in drawn.items()
    }


def _value(bound: BoundModel, run: Run, name: str) -> torch.Tensor:
    site, plain = run.nodes[name], bound.plain.nodes[name]
    if not plain["infer"].get("_deterministic") or site["infer"].get("decentred"):
        return run.value_of(site)
    value = site["value"].reshape(-1, run.subjects, *plain["value"].shape[1:])
    return value.expand(run.copies, *value.shape[1:])


def _may_be_derived(site: Message, subjects: int) -> bool:
    if not site.get("infer", {}).get("_deterministic"):
        return False
    value = site["value"]
    varies = value.shape[:1] == (subjects,) and bool((value != value[:1]).any())
    return varies and value.dim() <= 2 and value[0].numel() <= _LARGEST_DERIVED


def _plain(support: Support) -> Support:
    """With the widest of its bounds, as numbers."""
    bounds = zip((torch.min, torch.max), support["bounds"], strict=False)
    return support | {"bounds": [float(end(torch.as_tensor(x))) for end, x in bounds]}
