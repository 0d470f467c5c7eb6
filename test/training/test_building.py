"""The kernels build on the oldest compiler that is supported, and an install goes on with none."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="no kernels here"),
]


@pytest.mark.parametrize(("compiler", "built"), [("gcc-9", 2), ("false", 0)])
def test_the_build_succeeds(compiler, built, tmp_path):
    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    command = sys.executable, "setup.py", "-q", "build_ext", "-t", tmp_path / "objects", "-b", tmp_path / "built"
    environment = {**os.environ, "CC": compiler, "LDSHARED": f"{compiler} -shared"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
    assert len(list(tmp_path.rglob("*.so"))) == built
