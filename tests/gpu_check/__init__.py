"""What scripts/gpu-check runs. None of it imports safeops, which may not be built yet."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

# A stage's part of the report. Its "status" is "passed", "skipped", "failed", "timed out" (past its own
# limit), or "unfinished" (the command's time ran out, and --resume goes on with it).
Result = dict[str, Any]
