"""Ready models of dosing studies, and a search among them."""

from .models import Model
from .ready import pk
from .searching import Search, search

__all__ = ["Model", "Search", "pk", "search"]
