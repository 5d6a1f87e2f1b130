"""A callback opens its blocks in one hook and closes them in another, so one could stay open."""

import torch

import safeops
from safeops._faults import batches
from safeops._guard import switch
from tests.support import NAN, fault_of, look_up


def assert_everything_is_off():
    assert (switch.is_on(), batches.recent()) == (False, [])
    assert fault_of(look_up, [7], "cpu").value == 7  # so nothing collects
    (torch.ones((), requires_grad=True) * NAN).backward()
    safeops.check()  # so nothing watches
