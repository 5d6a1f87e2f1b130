"""Two real ranks under torchrun, with gloo on loopback. The scenarios are in on_two_ranks.py."""

import json

import pytest
import torch

import safeops
from tests.support import ROOT, look_up, run_python

SCENARIOS = [
    "every_rank_gets_every_fault",
    "a_clean_step_costs_one_all_reduce",
    "a_group_keeps_to_itself",
    "ddp_skips_a_bad_batch",
    "ddp_skips_a_nan",
    "only_the_rank_of_birth_names_the_op",
    "fsdp_trains_an_embedding",
    "dtensor_lookups_match_stock",
    "dtensor_ids_are_checked_against_the_whole_table",
    "other_uses_of_a_dtensor_are_refused",
]
needs_gloo = pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs a torch with gloo")


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return run_python(*launcher, *rendezvous, *arguments, **environment)


@needs_gloo
def test_two_ranks(tmp_path):
    result = torchrun(ROOT / "tests" / "integrations" / "on_two_ranks.py", tmp_path)
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    assert [list(report) for report in reports] == [SCENARIOS] * 2, result.stderr
    if failures := [failure for report in reports for failure in report.values() if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert result.stderr.count("embedding: input[0] is 55, outside [0, 3), on cpu of rank 1") == 1, result.stderr


@needs_gloo
def test_the_callbacks_on_two_ranks(tmp_path):
    result = torchrun(ROOT / "tests" / "integrations" / "callbacks_on_two_ranks.py", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("safeops: found 3 bad batches, and skipped 3 optimizer steps") == 1, result.stderr


@needs_gloo
@pytest.mark.slow
def test_the_ddp_example():
    result = torchrun(ROOT / "examples" / "with_ddp.py")
    assert (result.returncode, "input[0] is 99, outside [0, 10), on cpu of rank 1" in result.stdout) == (0, True)


def test_one_process_is_all_the_ranks():
    with safeops.collect(all_ranks=True) as faults:
        look_up([7], "cpu")
    assert [(fault.value, fault.rank) for fault in faults] == [(7, None)]
    with pytest.raises(ValueError, match="must be a process group"), safeops.collect(group="world"):
        pass
