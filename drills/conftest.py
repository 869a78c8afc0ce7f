import multiprocessing
import sys

import pytest
import torch

from mechuq import cli
from tests import tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def start():
    """Start a command in a forked process, which need not spend seconds on imports. Its errors go to `log`."""
    import mechuq.runs.start  # noqa: F401

    def command(arguments, log, prepare):
        prepare()
        sys.argv, sys.stderr = ["mechuq", *map(str, arguments)], log.open("w", buffering=1)
        cli.main()

    def fork(arguments, log, prepare=lambda: None):
        process = multiprocessing.get_context("fork").Process(target=command, args=(arguments, log, prepare))
        process.start()
        return process

    return fork
