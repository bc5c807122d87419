"""Plain words about the data and the model, each said once."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_NAME_SUBJECTS = ("unmeasured", "failed", "wild", "odd", "impossible", "rough")


class Confidential(str):
    """A notice that names a subject or one of its values, and so is never saved."""


@dataclass
class Notices:
    """The first message of each kind. Those that are ``held`` wait for `release`."""

    held: bool = False
    by_kind: dict[str, str] = field(default_factory=dict)

    def say(self, kind: str, message: str) -> None:
        if kind not in self.by_kind:
            self.by_kind[kind] = message
            if not self.held:
                warnings.warn(message, stacklevel=2)

    def withdraw(self, *kinds: str) -> None:
        self.by_kind = {kind: x for kind, x in self.by_kind.items() if kind not in kinds}

    def release(self, stacklevel: int) -> list[str]:
        for message in self.by_kind.values():
            warnings.warn(message, stacklevel=stacklevel + 1)
        return [Confidential(x) if k in _NAME_SUBJECTS else x for k, x in self.by_kind.items()]


def listed(names: Iterable[Any], most: int = 10) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + ", ..." * (len(texts) > most)
