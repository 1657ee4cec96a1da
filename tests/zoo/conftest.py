import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEADLESS = os.environ | {"OMP_NUM_THREADS": "1", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MPLBACKEND": "Agg"}


class Install:
    """A new virtual environment with only this package in it. It borrows the dependencies of the one that runs the tests."""

    def __init__(self, folder, *requirement):
        venv.create(folder / "venv", symlinks=os.name != "nt")
        scheme = "nt" if os.name == "nt" else "posix_prefix"
        paths = sysconfig.get_paths(scheme, vars={"base": folder / "venv", "platbase": folder / "venv"})
        self.executable = Path(paths["scripts"]) / "python"
        self.folder = folder / "a user's project"
        self.folder.mkdir()
        # A path in a .pth file is searched, but the .pth files that lie there, our own among them, are not run.
        (Path(paths["purelib"]) / "zz_dependencies.pth").write_text(sysconfig.get_path("purelib"))
        self.run("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", *requirement)

    def run(self, *arguments, check=True, **variables):
        command = [self.executable, *map(str, arguments)]
        result = subprocess.run(command, cwd=self.folder, env=HEADLESS | variables, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def zoo(self, command, *arguments):
        """Run ``python -m rl_zoo3.<first word>`` with the other words, then ``arguments``, and return what it printed."""
        module, *words = command.split()
        return self.run("-m", f"rl_zoo3.{module}", *words, *arguments).stdout


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The wheel, built from the source distribution as a release is."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder], cwd=ROOT, check=True)
    return Install(folder, next(folder.glob("*.tar.gz")))
