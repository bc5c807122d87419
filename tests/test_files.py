"""Writing files, and caches whose faults only cost a compile."""

import importlib
import math
import os
import shutil
import stat
import sys

import numba
import platformdirs
import pytest
import torch

from pyro_localw2 import _kernel_cache, _kernels
from pyro_localw2._files import atomically
from pyro_localw2.compiler import building
from pyro_localw2.dynamics import solve_ode


def write(path, content=b"new"):
    atomically(path, lambda file: file.write(content))


@pytest.mark.skipif(os.name != "posix", reason="needs modes and symbolic links")
def test_a_file_keeps_its_mode_and_its_link(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    real, link = tmp_path / ("x" * 250), tmp_path / "link"
    link.symlink_to(real.name)
    write("~/link", b"old")
    real.chmod(0o640)
    write("~/link")
    assert link.is_symlink() and real.read_bytes() == b"new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert set(tmp_path.iterdir()) == {real, link}


def test_a_failed_write_changes_nothing(tmp_path):
    write(path := tmp_path / "file", b"old")
    with pytest.raises(TypeError):
        write(path, "text")
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        write(tmp_path / "absent" / "file")


def test_a_solve_needs_no_home_folder(monkeypatch):
    def homeless(*_):
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("PYRO_LOCALW2_CACHE", raising=False)
    monkeypatch.setattr(platformdirs, "user_cache_path", homeless)
    found = solve_ode(lambda t, y: -y * torch.cosh(0 * t), torch.ones(1), [0.0, 1.0])
    assert found[1, 0].item() == pytest.approx(math.exp(-1), rel=1e-5)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def block(path):
    path.unlink()
    path.mkdir()


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Gives a kernel as a new process would find it, with an empty cache at first."""
    monkeypatch.setenv("PYRO_LOCALW2_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_kernel_cache, "BUILT", tmp_path / "built")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "scaling").mkdir()
    (tmp_path / "scaling" / "factor.py").write_text("FACTOR = 2")
    (tmp_path / "scaling" / "code.py").write_text(
        "from pyro_localw2._kernels import kernel\nfrom .factor import FACTOR\n"
        "f = kernel()(lambda x: FACTOR * x)"
    )

    def load():
        for name in ("scaling", "scaling.factor", "scaling.code"):
            sys.modules.pop(name, None)
        _kernel_cache._source_digest.cache_clear()
        return importlib.import_module("scaling.code").f

    return load


def was_cached(kernel, expected=42):
    assert kernel(21) == expected
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), flip_a_byte, block])
def test_a_damaged_kernel_is_compiled_and_stored_again(tmp_path, load_kernel, damage):
    assert [was_cached(load_kernel()) for _ in range(2)] == [False, True]
    (file,) = tmp_path.rglob("*.kernel")
    damage(file)
    assert [was_cached(load_kernel()) for _ in range(2)] == [False, damage is not block]


def test_a_kernel_follows_the_files_that_it_imports(tmp_path, load_kernel):
    was_cached(load_kernel())
    (tmp_path / "scaling" / "factor.py").write_text("FACTOR = 3")
    assert not was_cached(load_kernel(), 63)


def test_a_built_kernel_serves_this_processor_and_any_other(tmp_path, load_kernel):
    kernel, signature = load_kernel(), (numba.int64,)
    kernel.compile(signature)
    kernel._cache.save_overload(signature, kernel.overloads[signature], tmp_path / "built")
    shutil.rmtree(tmp_path / "cache")
    assert was_cached(load_kernel()) and not (tmp_path / "cache").exists()
    next((tmp_path / "built").glob("*.kernel")).unlink()  # as if built for another
    assert was_cached(load_kernel()) and (tmp_path / "cache").exists()


def test_a_fit_calls_kernels_only_with_the_types_that_are_built(fitted):
    solve_ode(lambda t, y: -y * y, torch.ones(1), [0.0, 1.0])
    built = {*building.declared()}
    used = {(kernel, x) for kernel, _ in built for x in kernel.signatures}
    assert len(used) > 6 and used <= built


@pytest.mark.parametrize("shown", [False, True])
def test_a_compile_is_shown_once_where_progress_is(shown, capsys, monkeypatch):
    monkeypatch.setitem(globals(), "__name__", "pyro_localw2.example")
    _kernels._say_once.cache_clear()
    with _kernels.showing_compiles(shown):
        for number in (1, 1.0):
            assert _kernels.kernel()(eval("lambda x: x + 1"))(number) == 2
    assert capsys.readouterr().err.count("Compiling") == shown
