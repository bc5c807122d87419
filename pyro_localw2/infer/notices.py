"""Plain words about the data and the model, each said once."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

_UNSAVED = "[not saved]"


class Notice(str):
    """A message as it is shown. Only its ``text``, which tells of no subject, is ever saved."""

    kind: str = ""
    text: str | None = None
    subjects: tuple[Any, ...] = ()

    @staticmethod
    def of(
        kind: str, text: str, subjects: Iterable[Any] = (), details: Iterable[str] = ()
    ) -> "Notice":
        """``{subjects}`` in the text stands for those, and each ``{details}`` for the next."""
        subjects = tuple(subjects)
        pieces = text.replace("{details}", "\0").replace("{subjects}", listed(subjects)).split("\0")
        notice = Notice("".join(map("".join, zip_longest(pieces, details, fillvalue=""))))
        notice.kind, notice.subjects = kind, subjects
        notice.text = text.replace("{subjects}", _UNSAVED).replace("{details}", _UNSAVED)
        return notice


@dataclass
class Notices:
    """The first message of each kind. Those that are ``held`` wait for `release`."""

    held: bool = False
    by_kind: dict[str, str] = field(default_factory=dict)
    _said: dict[str, Notice] = field(default_factory=dict)

    def say(
        self, kind: str, text: str, subjects: Iterable[Any] = (), details: Iterable[str] = ()
    ) -> None:
        """Whatever names a subject, or one of its values, goes in ``subjects`` or ``details``."""
        notice = text if isinstance(text, Notice) else Notice.of(kind, text, subjects, details)
        if kind not in self.by_kind:
            self.by_kind[kind] = str(notice)
            if not self.held:
                warnings.warn(str(notice), stacklevel=2)
        if self.by_kind[kind] == notice:
            self._said[str(notice)] = notice

    def __getitem__(self, kind: str) -> Notice:
        """One that came from a checkpoint has no text that is known to be safe to save."""
        return self._said.get(self.by_kind[kind], Notice(self.by_kind[kind]))

    def withdraw(self, *kinds: str) -> None:
        self.by_kind = {kind: x for kind, x in self.by_kind.items() if kind not in kinds}

    def release(self, stacklevel: int) -> list[str]:
        for message in self.by_kind.values():
            warnings.warn(message, stacklevel=stacklevel + 1)
        return [self[kind] for kind in self.by_kind]


def listed(names: Iterable[Any], most: int = 10) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + ", ..." * (len(texts) > most)
