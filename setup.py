"""Compile the kernels when the package is built, so that a first fit does not wait for them."""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildKernels(build_py):
    def run(self):
        super().run()
        root = Path(__file__).parent if self.editable_mode else Path(self.build_lib)
        script = root / "pyro_localw2" / "compiler" / "building.py"
        subprocess.run([sys.executable, "-B", "-P", script], check=True)


setup(cmdclass={"build_py": BuildKernels})
