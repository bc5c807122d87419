"""Open an SBML file, flatten its submodels, and refuse the packages that change its meaning."""

import codecs
import re
from pathlib import Path
from typing import Any
from xml.parsers import expat

import libsbml

from ..limits import DEEPEST, check_size

_MEGABYTES = 20
_MOST_ELEMENTS = 200_000
_MOST_OPERANDS = 2000
"""libSBML nests a long sum two by two, and then recurses through it."""
_MOST_PARTS = 20_000
# These draw or annotate a model. A draw from distrib, and an objective of fbc, are refused apart.
_HARMLESS = {"comp", "layout", "render", "groups", "distrib", "fbc", "l3v2extendedmath"}


def refusal(element: Any, problem: str) -> ValueError:
    """An error that begins with the element's kind, id and line."""
    name = f" {element.getId()!r}" if element.getId() else ""
    line = f" on line {element.getLine()}" if element.getLine() else ""
    return ValueError(f"The {element.getElementName()}{name}{line} {problem}")


def read_document(path: Path) -> Any:
    """The document, whose model lives only as long as it does."""
    files = [path.resolve()]
    for file in files:
        files += sorted(_screen(file) - set(files))
    document = _parsed(files[0])
    _check_errors(document, path)
    if document.getLevel() < 2:
        raise ValueError(f"{path.name} is in SBML Level 1. Export it as Level 2 or 3.")
    if document.getModel() is None:
        raise ValueError(f"{path.name} holds no model.")
    _check_packages(document)
    if document.isPackageEnabled("comp"):
        _count_parts(document.getModel(), {}, 0)
        options = libsbml.ConversionProperties()
        options.addOption("flatten comp", True)
        options.addOption("performValidation", False)  # it also judges units and notes
        if document.convert(options) != libsbml.LIBSBML_OPERATION_SUCCESS:
            _check_errors(document, path)
            raise ValueError(f"libSBML cannot flatten the submodels of {path.name}.")
        _check_packages(document)
    return document


def _parsed(path: Path) -> Any:
    """libSBML takes UTF-8 alone, and no Level 3 layout in Level 2, though tools write both."""
    raw = path.read_bytes()
    declared = re.match(rb"""<\?xml[^>]*encoding=["']([\w.-]+)""", raw)
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else declared[1].decode() if declared else "utf-8-sig")
    text = re.sub(r"\A(<\?xml[^>]*>)?", '<?xml version="1.0" encoding="UTF-8"?>', text)
    if re.search(r"""<sbml\b[^>]*\slevel=["']2""", text):
        text = re.sub(r"""[ \t](layout|render):required=["']\w+["']""", "", text)
        text = re.sub(
            r"www\.sbml\.org/sbml/level3/version\d/(layout|render)/", r"drawing/\1/", text
        )
    document = libsbml.readSBMLFromString(text)
    document.setLocationURI(f"file:{path}")
    return document


def _screen(path: Path) -> set[Path]:
    """Check a file's size and depth, and give the files that it refers to."""
    check_size(path, _MEGABYTES)
    parser, sources = expat.ParserCreate(namespace_separator=" "), set()
    children, count = [0], 0

    def refuse(problem: str) -> None:
        raise ValueError(f"{path.name}, line {parser.CurrentLineNumber}: {problem}.")

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count
        count, children[-1] = count + 1, children[-1] + 1
        if len(children) > DEEPEST:
            refuse(f"elements are nested deeper than the limit of {DEEPEST}")
        if count > _MOST_ELEMENTS:
            refuse(f"the file has more elements than the limit of {_MOST_ELEMENTS:,}")
        if "MathML" in tag and children[-1] > _MOST_OPERANDS:
            refuse(f"a formula has more operands than the limit of {_MOST_OPERANDS:,}")
        if tag.endswith(" drawFromDistribution"):  # of a draft, which libSBML passes over
            refuse("a draw from a distribution (distrib) is not supported")
        children.append(0)
        if tag.endswith(" externalModelDefinition"):
            source = next((x for key, x in attributes.items() if key.endswith("source")), "")
            if not (other := path.parent / source.removeprefix("file:")).is_file():
                refuse(f"the external model {source!r} is no file here. Save it beside this one")
            sources.add(other.resolve())

    parser.StartElementHandler, parser.EndElementHandler = start, lambda tag: children.pop()
    parser.EntityDeclHandler = lambda name, *_: refuse(f"the XML entity {name!r} is not supported")
    try:
        with path.open("rb") as file:
            parser.ParseFile(file)
    except expat.ExpatError as error:
        raise ValueError(f"{path.name} is not XML: {error}. Unpack an archive first.") from None
    return sources


def _check_errors(document: Any, path: Path) -> None:
    for error in map(document.getError, range(document.getNumErrors())):
        if error.isError() or error.isFatal():
            message = " ".join(error.getMessage().split())
            raise ValueError(f"{path.name}, line {error.getLine()}, is not valid SBML: {message}")


def _check_packages(document: Any) -> None:
    for plugin in map(document.getPlugin, range(document.getNumPlugins())):
        if plugin.getPackageName() not in _HARMLESS:
            raise ValueError(f"The SBML package {plugin.getPackageName()!r} is not supported.")
    if (fluxes := document.getModel().getPlugin("fbc")) and fluxes.getNumObjectives():
        raise refusal(fluxes.getObjective(0), "needs flux balance (fbc), which is not supported.")


def _count_parts(model: Any, known: dict[tuple[str, str], int], depth: int) -> int:
    """Submodels multiply, so a short file can flatten into one that fills the memory."""
    document, plugin = model.getSBMLDocument(), model.getPlugin("comp")
    key = document.getLocationURI(), model.getId()
    if key not in known:
        count = 1 + model.getListOfAllElements().getSize()
        for part in plugin.getListOfSubmodels() if plugin else ():
            inner = document.getPlugin("comp").getModel(part.getModelRef())
            if isinstance(inner, libsbml.ExternalModelDefinition):
                inner = inner.getReferencedModel()
            if inner is None:
                raise refusal(part, f"refers to {part.getModelRef()!r}, which is no model.")
            if depth > 30:
                raise refusal(part, "contains itself, or is nested more than 30 deep.")
            count += _count_parts(inner, known, depth + 1)
            if count > _MOST_PARTS:
                raise refusal(part, f"takes the model past the limit of {_MOST_PARTS:,} parts.")
        known[key] = count
    return known[key]
