"""What torchrun and --workers tell their processes. Nothing heavy is imported: the command uses this too."""

import os
from pathlib import Path

STORE_VARIABLE = "BERTSMITH_STORE_FILE"  # where the processes of --workers meet


def launched_processes() -> int | None:
    """How many there are, if this is one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() else None


def launch_id() -> str | None:
    """Stays the same while one torchrun starts its processes again and again. Its folder for errors does too."""
    parents = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents  # LAUNCH/attempt_N/RANK/error.json
    return parents[2].name if len(parents) > 2 else None
