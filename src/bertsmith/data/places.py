"""Where examples are in their file, for messages."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Places:
    unit: str = "line"  # or row, or record
    numbers: Sequence[int] = ()

    def of(self, *examples: int) -> str:
        first = ", ".join(str(self.numbers[index]) for index in examples[:5]) + ", ..." * (len(examples) > 5)
        return f"{self.unit}{'s' * (len(examples) > 1)} {first}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
