import contextlib
import gc
import os
import zlib

import pytest
import torch

import safeops
from safeops._faults import deferred, pending_faults
from tests.isolation import no_network, no_simulator
from tests.simulator.device import simulator
from tests.witness import IndexWitness

# That cache would serve a backward graph that an earlier version of the derivatives made.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# These save each process a trial of the compiler and a pool of workers, and its idle threads their spinning.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

DEVICES = ("cpu", "simulated", "cuda")


def pytest_addoption(parser):
    parser.addoption("--devices", help=f"some of {','.join(DEVICES)}; by default all that this machine has")


def chosen_devices(config):
    option = config.getoption("--devices")
    return option.split(",") if option else DEVICES[: 3 if torch.cuda.is_available() else 2]


def pytest_configure(config):
    devices = chosen_devices(config)
    if not set(devices) <= set(DEVICES):
        raise pytest.UsageError(f"--devices takes some of {','.join(DEVICES)}")
    if "cuda" in devices and not torch.cuda.is_available():
        raise pytest.UsageError("--devices asks for cuda, but torch sees no GPU")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", chosen_devices(metafunc.config), indirect=True)


def pytest_itemcollected(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "sim" in item.fixturenames or params.get("device") == "simulated":
        item.add_marker("simulator")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and every test


def pytest_runtest_setup(item):
    for marker, device in (("gpu", "cuda"), ("simulator", "simulated")):
        if item.get_closest_marker(marker) and device not in chosen_devices(item.config):
            pytest.skip(f"needs the {device} device")


@contextlib.contextmanager
def nothing_left_pending():
    yield
    safeops.check()


@pytest.fixture(autouse=True)
def _only_what_is_marked(request):
    markers = {marker.name for marker in request.node.iter_markers()}
    with contextlib.ExitStack() as stack:
        if not markers & {"network", "slow"}:
            stack.enter_context(no_network())
        if not markers & {"simulator", "slow"}:
            stack.enter_context(no_simulator())
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    pending_faults.reset()
    deferred.reset()
    with nothing_left_pending():
        yield
    safeops.configure(on_fault="raise", finite="auto", save_to=False)


@pytest.fixture
def device(request):
    """Where to make tensors. The simulated GPU takes CPU tensors."""
    if request.param != "simulated":
        yield request.param
        return
    # The two simulated devices differ in architecture; each test always gets the same one.
    with simulator().installed(zlib.crc32(request.node.name.encode()) % 2), nothing_left_pending():
        yield "cpu"


@pytest.fixture
def sim():
    with simulator().installed() as installed, nothing_left_pending():
        yield installed


@pytest.fixture
def stock_sees_no_bad_index():
    with IndexWitness():
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
