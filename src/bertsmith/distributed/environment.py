"""What torchrun and --workers tell their processes. Nothing heavy is imported: the command uses this too."""

import os
from pathlib import Path

STORE_VARIABLE = "BERTSMITH_STORE_FILE"  # where the processes of --workers meet


def launched_processes() -> int | None:
    """Return the world size, if torchrun or --workers started this process."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() else None


def launch_id() -> str | None:
    """Return an id that stays the same while one torchrun restarts its processes: the name of its error folder."""
    parents = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents  # LAUNCH/attempt_N/RANK/error.json
    return parents[2].name if len(parents) > 2 else None
