"""Runs the benchmarks that are named, or the quick ones, and writes their tables into docs/benchmarks.md."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import PAGE
from benchmarks.kept import runs_folder

QUICK = ("accuracy", "predict", "serve", "compression", "training", "masked_lm", "exchange")
SLOW = (
    "fast", "encoders", "exchange_accuracy", "few_labels", "abstaining", "audit", "long_documents", "search",
    "search_compression", "rerank",
)  # fmt: skip
BENCHMARKS = (*QUICK, *SLOW)


def machine() -> str:
    import torch

    processor = torch.cpu.get_capabilities()["cpu_name"] or platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "onnxruntime"))
    threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {threads}; {libraries}."


def measure(name: str) -> None:
    with TemporaryDirectory() as scratch:
        tables = import_module(f"benchmarks.{name}").run(Path(scratch))
    if not tables:
        sys.exit(f"The benchmark {name} has no figures. Check BERTSMITH_SETS.")
    section = f"<!-- {name} -->\n{tables}\n\n`make bench ONLY={name}`: {machine()}\n<!-- end -->"
    print(section)
    PAGE.write_text(re.sub(f"<!-- {name} -->.*?<!-- end -->", lambda _: section, PAGE.read_text(), flags=re.DOTALL))


def main(names: Sequence[str]) -> None:
    if not set(names) <= set(BENCHMARKS):
        sys.exit(f"Give all, or some of these benchmarks: {', '.join(BENCHMARKS)}.")
    if "BERTSMITH_DATA" not in os.environ:
        sys.exit("Set BERTSMITH_DATA to the data folder that docs/benchmarks.md describes.")
    if len(names) == 1:
        measure(names[0])
        return
    with TemporaryDirectory() as shared:
        environment = os.environ | {"BERTSMITH_RUNS": str(runs_folder(Path(shared)))}
        for name in names:  # a process each: on Linux a child's peak memory starts from its parent's
            subprocess.run([sys.executable, "-m", "benchmarks", name], check=True, env=environment)


main(BENCHMARKS if sys.argv[1:] == ["all"] else sys.argv[1:] or QUICK)
