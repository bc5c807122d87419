"""Models from SBML files, PEtab problems and NONMEM control streams."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyro.distributions import Distribution

    from ..data import Trajectories
    from ..infer import Fit
    from .nonmem.model import StreamModel
    from .petab.model import ProblemModel
    from .sbml.system import System

__all__ = ["read_nonmem", "read_petab", "read_sbml", "write_nonmem"]


def read_sbml(
    path: str | os.PathLike[str], *, rtol: float | None = None, atol: float | None = None
) -> "System":
    """Read a model in SBML Level 2 or 3. It needs the ``sbml`` extra.

    Args:
        path: The file. Those that a ``comp`` model refers to are found from its folder.
        rtol, atol: The solver's tolerances, as in `solve_ode`. By default ``rtol`` is 2e-6, or
            for n > 20 states 1e-6 √n, and each state's ``atol`` is a millionth of ``rtol`` times
            the size that it reaches.

    Returns:
        A [system](formats.md#sbml) with ``parameters``, ``solve(times, **values)`` and
        ``population(vary, observe)``.

    Raises:
        ValueError: For what is not supported, with its line or id.
    """
    _require("libsbml", "read_sbml", "sbml")
    from .sbml.document import read_document
    from .sbml.network import read_network
    from .sbml.system import System

    document = read_document(Path(path).expanduser())
    return System(read_network(document.getModel()), rtol, atol)


def read_petab(
    path: str | os.PathLike[str],
    *,
    vary: "Sequence[str] | Mapping[str, Distribution]" = (),
    priors: bool = False,
    rtol: float = 1e-8,
    atol: float | None = None,
) -> "tuple[ProblemModel, Trajectories]":
    """Read a problem in PEtab 1 or 2. It needs the ``petab`` extra.

    Args:
        path: Its YAML file.
        vary: Parameters that differ between cells, each with a log-normal prior around its nominal
            value; or map them to priors. A cell is an experiment's rows of one ``replicateId``.
        priors: Whether the estimated parameters have the priors that the table states. By default
            their medians are the nominal values.
        rtol, atol: As in `read_sbml`.

    Returns:
        A [Pyro model](formats.md#petab) whose sites are the estimated parameters, and its data.

    Raises:
        ValueError: For what is not supported, with its file and line.
    """
    _require("petab", "read_petab", "petab")
    from .petab.model import read_problem

    if isinstance(vary, str):
        raise TypeError(f"Give the names as a list, as in [{vary!r}].")
    return read_problem(Path(path).expanduser(), vary, priors, (rtol, atol))


def read_nonmem(
    path: str | os.PathLike[str], *, free: bool = False
) -> "tuple[StreamModel, Trajectories]":
    """Read a NONMEM control stream and its data. It needs the ``nonmem`` extra.

    Args:
        path: The control stream. Its ``$DATA`` is found from its folder.
        free: Whether to learn the population's shape. Each THETA that has an ETA then becomes a
            site of the subjects. By default the ETAs stay Gaussian, with OMEGA as it is written.

    Returns:
        A [Pyro model](formats.md#nonmem) whose sites have the stream's names, and its data.

    Raises:
        ValueError: For what is not supported, with its line.
    """
    _require("pharmpy", "read_nonmem", "nonmem")
    from .nonmem.reading import read_study

    return read_study(Path(path).expanduser(), free)[:2]


def write_nonmem(
    path: str | os.PathLike[str], fit: "Fit", folder: str | os.PathLike[str]
) -> list[Path]:
    """Write a stream's fit as NONMEM's ``.ext``, ``.cov``, ``.phi`` and ``$TABLE`` files.

    Args:
        path: The control stream.
        fit: Of the model and data that `read_nonmem` gives for it, without ``free``.
        folder: Where to write. Files of the same names are replaced. Unless it is the stream's
            own, it also gets a copy of the stream, which xpose and Pharmpy read first.

    Returns:
        The [files](formats.md#results).
    """
    _require("pharmpy", "write_nonmem", "nonmem")
    from .nonmem.results import write_results

    return write_results(Path(path).expanduser(), fit, Path(folder).expanduser())


def _require(module: str, reader: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ImportError(
            f"{reader} needs {module}, which is not installed. Run: "
            f"pip install 'pyro-localw2[{extra}]'"
        )
