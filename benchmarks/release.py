"""An earlier commit of mechuq beside this one, each in a process of its own."""

import io
import multiprocessing
import subprocess
import sys
import tarfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
UNBATCHED = "bcbdbe4"  # the last commit that worked on one sequence at a time


@contextmanager
def checkout(commit):
    """A folder with that commit's package."""
    archive = subprocess.run(["git", "archive", commit, "mechuq"], cwd=ROOT, capture_output=True, check=True).stdout
    with TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)


@contextmanager
def process_with(package, module):
    """`call(name, *arguments)`, which runs a function of `module` with the mechuq in that folder."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda name, *arguments: pool.submit(_call, package, module, name, arguments).result()


def _call(package, module, name, arguments):
    if "mechuq" not in sys.modules:
        sys.path.insert(0, str(package))
    assert Path(import_module("mechuq").__file__).is_relative_to(package)
    return getattr(import_module(module), name)(*arguments)
