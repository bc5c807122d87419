"""SAS and Parquet files, as DataFrames."""

from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

# pandas has readers for SAS too, but takes a transport file's 0 for 5e-79.
_READERS = {
    ".xpt": ("pyreadstat", "read_xport"),
    ".xport": ("pyreadstat", "read_xport"),
    ".sas7bdat": ("pyreadstat", "read_sas7bdat"),
    ".parquet": ("pyarrow.parquet", "read_table"),
    ".pq": ("pyarrow.parquet", "read_table"),
}
SUFFIXES = tuple(_READERS)


def read_frame(path: Path, encoding: str) -> pd.DataFrame:
    module, function = _READERS[path.suffix.lower()]
    try:
        read: Any = getattr(import_module(module), function)
    except ImportError as error:
        raise ImportError(
            f"Reading {path.name} needs {module.partition('.')[0]}. Install it with "
            'pip install "pyro-localw2[files]".'
        ) from error
    path.stat()  # a missing file is no damaged one
    try:
        if module != "pyreadstat":
            return read(path).to_pandas()
        return read(str(path), encoding=None if encoding == "utf-8-sig" else encoding)[0]
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(
            f"{path.name} is not a readable {path.suffix} file ({error}). Export it again, or, if "
            "its text is not UTF-8, pass its encoding, such as encoding='cp1252'."
        ) from error
