"""Write a file so that a reader sees the old one or the new one, and never a part."""

import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO


def atomically(path: str | os.PathLike[str], write: Callable[[BinaryIO], Any]) -> None:
    """A file that exists keeps its mode, and a symbolic link keeps pointing at it."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"{path} cannot be written, because the folder {target.parent} does not exist. "
            "Create it, or name another."
        )
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # there is no file yet, or its file system has no modes
                shutil.copymode(target, partial)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
