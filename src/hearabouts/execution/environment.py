"""What this process may use: its CPU count, and its rank under torchrun."""

import os

from hearabouts.errors import UsageError

CORES_VARIABLE = "HEARABOUTS_CORES"


def get_cpu_count() -> int:
    """Return `HEARABOUTS_CORES`, or else the CPU count that affinity and a container's quota allow."""
    if value := os.environ.get(CORES_VARIABLE):
        if not value.isdecimal() or int(value) < 1:
            raise UsageError(f"{CORES_VARIABLE} must be a positive integer, got '{value}'; set it to 1 or more")
        return int(value)
    from joblib import cpu_count  # slow to import

    return min(cpu_count(), os.process_cpu_count() or 1)


def is_distributed() -> bool:
    """Return whether torchrun started this process as one of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_rank_zero() -> bool:
    """Return whether this process logs and writes outputs. True outside torchrun."""
    return not is_distributed() or os.environ.get("RANK", "0") == "0"
