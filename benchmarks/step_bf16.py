"""`step` in bf16, which `--precision auto` takes on a processor that has it."""

from pathlib import Path

from benchmarks import step
from bertsmith.kernels.linear import BF16_IS_FASTER


def run(scratch: Path) -> str | None:
    return step.run(scratch, "bf16") if BF16_IS_FASTER else None
