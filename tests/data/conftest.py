import textwrap

import pytest

from pyro_localw2.data import read_table


@pytest.fixture
def read(tmp_path):
    """Read a table written out in the test."""

    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(textwrap.dedent(content).lstrip("\n").encode())
        return read_table(path, **options)

    return read
