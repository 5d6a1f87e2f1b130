"""`make mutants` takes long, so the suite checks that its tables still match the source."""

from tests.mutants.sites import Patcher
from tests.support import ROOT


def test_every_entry_matches_a_check():
    patcher = Patcher()
    for path in ROOT.glob("csrc/**/*.*"):
        patcher(path.relative_to(ROOT).as_posix(), path.read_bytes())
    assert patcher.stale_entries() == []
