"""Takes the network and the simulator from each test that is not marked as needing them.

A GPU host may have neither, and scripts/gpu-check goes by the markers. So a missing one must fail everywhere.
"""

import contextlib
import socket
import subprocess

import pytest

from tests.simulator import FOLDER
from tests.simulator.device import simulator

UNMARKED = "this test uses the simulator, so it needs @pytest.mark.simulator"


@contextlib.contextmanager
def no_network():
    """Through proxy settings, since child processes inherit them. Loopback still works."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))  # and never listens, so it refuses every connection
        proxy = "http://{}:{}".format(*closed.getsockname())
        for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1"}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        patch.setenv("PIP_RETRIES", "0")
        yield


@contextlib.contextmanager
def no_simulator():
    """Whether or not it is built, and in child processes too."""
    start, uses = subprocess.Popen.__init__, simulator.cache_info()

    def start_without_it(process, args, *rest, **options):
        if "tests.simulator" in str(args) or str(FOLDER) in str(args):
            pytest.fail(UNMARKED)
        start(process, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start_without_it)
        yield
    if simulator.cache_info() != uses:
        pytest.fail(UNMARKED)
