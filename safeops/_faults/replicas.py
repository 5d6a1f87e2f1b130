"""Says which replica of a DataParallel a finding is from."""

from __future__ import annotations

from typing import Any

from safeops._faults.fault import Finding


class _ReplicaFinding(Finding):
    replica: int | None = None

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), "replica": self.replica}


def in_replica(finding: Finding, replica: int | None) -> Finding:
    if replica is None:
        return finding
    complaint = ", ".join(filter(None, [finding.complaint, f"in replica {replica}"]))
    numbered = _ReplicaFinding(*finding._replace(complaint=complaint))
    numbered.replica = replica
    return numbered
