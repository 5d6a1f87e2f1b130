"""A server's requests, each in a block with scope="thread": exactly the bad ones fail."""

import asyncio
import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import safeops
from safeops._native import library
from tests.simulator.device import simulator
from tests.support import NAN

THREADS, TASKS, VOCABULARY = 8, 64, 10


@contextlib.contextmanager
def collecting():
    with safeops.collect(scope="thread") as faults:
        yield
    if faults:
        raise faults[0]


class Server:
    """A request's number decides its ids. A bad one carries that number as an id, or else a NaN at a known place."""

    def __init__(self, way, requests, device, is_simulated):
        self.device, self.is_simulated, self.by_nan = device, is_simulated, way.startswith("watch")
        self.model = (safeops.nn.Embedding if way in ("defer", "collect") else nn.Embedding)(VOCABULARY, 2).to(device)
        self.rows = self.model.weight.tolist()
        if self.by_nan:
            self.model = nn.ReLU()
        self.bad = set(random.Random(0).sample(range(requests), requests // 50))
        self.block = {
            "guard": lambda: safeops.guard(scope="thread"),
            "guard-defer": lambda: safeops.guard(on_fault="defer", scope="thread"),
            "defer": lambda: safeops.options(on_fault="defer", scope="thread"),
            "collect": collecting,
            "watch": lambda: safeops.watch(scope="thread"),
            "watch-model": lambda: safeops.watch(self.model, scope="thread"),
        }[way]
        with self.block():  # the warm-up that docs/serving.md asks for
            pass
        self.expected = [self.expected_of(number) for number in range(requests)]

    def expected_of(self, number):
        if number in self.bad:
            return ("fault", (number % 7,) if self.by_nan else VOCABULARY + number, 0)
        return [float(number)] * 7 if self.by_nan else [self.rows[number % VOCABULARY]]

    def compute(self, number):
        if self.is_simulated:
            simulator().use_stream(number % 4)
        if self.by_nan:
            values = [NAN if number in self.bad and at == number % 7 else float(number) for at in range(7)]
        else:
            values = [VOCABULARY + number if number in self.bad else number % VOCABULARY]
        with torch.no_grad():
            return self.model(torch.tensor(values, device=self.device))

    def refusal(self, fault):
        return ("fault", fault.position if self.by_nan else fault.value, fault.repeats + len(fault.others))

    def answer(self, number):
        try:
            with self.block():
                result = self.compute(number)
        except safeops.SafeOpsError as fault:
            return self.refusal(fault)
        return result.tolist()

    async def answer_in_turns(self, number, places):
        async with places:
            try:
                with self.block():
                    await asyncio.sleep(0)
                    result = self.compute(number)
                    for _ in range(number % 3 + 1):  # so that blocks end in another order than they began
                        await asyncio.sleep(0)
            except safeops.SafeOpsError as fault:
                return self.refusal(fault)
        return result.tolist()

    def by_threads(self):
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-4)
        try:
            with ThreadPoolExecutor(THREADS) as pool:
                return list(pool.map(self.answer, range(len(self.expected))))
        finally:
            sys.setswitchinterval(interval)

    def by_tasks(self):
        async def serve():
            places = asyncio.Semaphore(TASKS)
            return await asyncio.gather(*(self.answer_in_turns(number, places) for number in range(len(self.expected))))

        try:
            return asyncio.run(serve())
        finally:
            if self.is_simulated:
                simulator().use_stream(0)


@pytest.mark.parametrize("serve", [Server.by_threads, Server.by_tasks])
@pytest.mark.parametrize("requests", [200, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["guard", "guard-defer", "defer", "collect", "watch", "watch-model"])
def test_exactly_the_bad_requests_fail(way, requests, serve, device, request):
    server = Server(way, requests, device, request.node.callspec.params["device"] == "simulated")
    answers = serve(server)
    assert [number for number in range(requests) if answers[number] != server.expected[number]] == []
    assert (sum(safeops.fault_counts().values()), library.remembered_contexts()) == (requests // 50, 0)


@pytest.mark.parametrize("way", ["defer", "collect"])
def test_with_more_requests_than_error_slots(way, sim):
    library.reset_slots(slots=8)
    server = Server(way, 200, "cpu", is_simulated=True)
    assert server.by_tasks() == server.expected


def test_slots_come_back_so_that_later_requests_do_not_wait(sim):
    library.reset_slots(slots=8)
    server = Server("defer", 20, "cpu", is_simulated=True)
    for number in range(20):
        with server.block():
            before = sim.counts("cudaStreamSynchronize")
            server.compute(4 * number)
            assert sim.counts("cudaStreamSynchronize") == before
