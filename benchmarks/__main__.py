"""Runs the benchmarks that are named, or all, and writes their tables into docs/benchmarks.md."""

import os
import platform
import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import PAGE

BENCHMARKS = (
    "fast",
    "compression",
    "search_compression",
    "predict",
    "serve",
    "training",
    "accuracy",
    "few_labels",
    "rerank",
    "abstaining",
    "audit",
    "long_documents",
    "search",
    "masked_lm",
    "exchange_accuracy",
    "exchange",
)


def machine() -> str:
    import torch

    processor = torch.cpu.get_capabilities()["cpu_name"] or platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "onnxruntime"))
    threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {threads}; {libraries}."


def measure(name: str) -> None:
    with TemporaryDirectory() as scratch:
        tables = import_module(f"benchmarks.{name}").run(Path(scratch))
    section = f"<!-- {name} -->\n{tables}\n\n`make bench ONLY={name}`: {machine()}\n<!-- end -->"
    print(section)
    PAGE.write_text(re.sub(f"<!-- {name} -->.*?<!-- end -->", lambda _: section, PAGE.read_text(), flags=re.DOTALL))


def main(names: list[str]) -> None:
    if not set(names) <= set(BENCHMARKS):
        sys.exit(f"The benchmarks are: {', '.join(BENCHMARKS)}.")
    if "BERTSMITH_DATA" not in os.environ:
        sys.exit("Set BERTSMITH_DATA to the data folder that docs/benchmarks.md describes.")
    if len(names) == 1:
        measure(names[0])
        return
    # A process each: on Linux a child's peak memory starts from its parent's.
    for name in names:
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


main(sys.argv[1:] or list(BENCHMARKS))
