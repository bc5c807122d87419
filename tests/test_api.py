"""The public interface. A released line of public_api.txt may gain optional arguments, no more.

After adding a name, ``python tests/test_api.py`` rewrites that file, which the reference follows.
"""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import torch

import pyro_localw2 as lw

PINNED = Path(__file__).with_name("public_api.txt")
PAGE = (PINNED.resolve().parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
LAYERS = [import_module(f"pyro_localw2.{x}") for x in re.findall(r"<!-- names in (\w+) -->", PAGE)]
RESULTS = {"Fit", "Likelihood", "Comparison", "Cost", "Outcome", "Posterior", *lw.analysis.__all__}
RESULTS |= {"Forecast", "Policy", "RareProbability", "Regimens", "Rollout"}
RESULTS |= {"Estimator", "Predictor", "Model", "Search"}
# Members through which the package's layers talk to each other, by the class that defines them.
INTERNAL = {
    "Fit": {
        "learned",
        "memory",
        "marks",
        "typical",
        "errors",
        "estimated",
        "unrefined",
        "known",
        "levels",
        "steps",
        "headlines",
        "modellers_table",
    },
    "Model": {"structure", "facts", "meanings", "ratios"},
    "Hazard": {"between"},
    "Target": {"judge"},
    "Individuals": {"fit", "study"},
    "Kernel": {"chains"},
    "Trained": {"kind", "networks"},
    "Estimator": {"stages"},
    "Posterior": {"as_guide"},
    "PopulationGuide": {"adopt", "memory", "announce", "population", "prepare", "ready"}
    | {"standardised", "follow_hyperparameters", "follow_levels"},
    "SimulationLoss": {
        "evaluate",
        "measure",
        "simulations",
        "has_potential",
        "finds_design",
        "whitens",
    },
    "Summaries": {"published", "stand_ins"},
}


def public_names(module):
    """Each name of a layer, by its shortest path, with its object."""
    layer = module.__name__.rpartition(".")[2]
    for name in module.__all__:
        item = getattr(module, name)
        yield ("lw." if vars(lw).get(name) is item else f"lw.{layer}.") + name, item


def members(item):
    """The public methods, properties and fields that this package gives a class."""
    lineage = item.__mro__ if inspect.isclass(item) else ()
    ours = [base for base in lineage if base.__module__.startswith("pyro_localw2.")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    inherited = {name for base in lineage if base not in ours for name in dir(base)}
    fields = {name for base in ours for name in inspect.get_annotations(base)}
    kept = names - inherited - {"training"} | names & {"median", "quantiles"}
    kept -= {name for base in ours for name in INTERNAL.get(base.__name__, ())}
    for name in sorted(name for name in kept if not name.startswith("_")):
        yield name, None if name in fields else getattr(item, name)


def arguments(item):
    """As in ``(model, *, seed=None)``. Empty for what users do not call."""
    made_by_us = inspect.isclass(item) and (item.__name__ in RESULTS or issubclass(item, Exception))
    if made_by_us or not callable(item):
        return ""
    given = inspect.signature(item).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in given if x.name != "self"]
    return str(inspect.Signature(plain)).replace("<factory>", "...")


def interface():
    """Each line of public_api.txt, with its object, or None for a field."""
    for module in LAYERS:
        for path, item in public_names(module):
            yield path + arguments(item), item
            for name, member in members(item):
                yield f"{path}.{name}{arguments(member)}", member


def test_public_names_and_signatures_are_those_pinned():
    assert [line for line, _ in interface()] == PINNED.read_text(encoding="utf-8").splitlines()


def test_the_top_level_exports_nothing_else():
    layered = {name for module in LAYERS for name in module.__all__}
    packages = {"analysis", "baselines", "decisions", "formats", "library", "problems"}
    assert set(lw.__all__) - layered == packages


def test_everything_but_a_field_has_a_docstring():
    assert [line for line, item in interface() if item is not None and not item.__doc__] == []


def test_the_examples_in_the_reference_need_only_public_names():
    texts = dict.fromkeys(inspect.getdoc(item) for _, item in interface() if item is not None)
    names = {"torch": torch, **vars(lw)}
    test = doctest.DocTestParser().get_doctest("\n\n".join(texts), names, "api", None, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted > 10
    assert not result.failed


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line, _ in interface()), encoding="utf-8")
