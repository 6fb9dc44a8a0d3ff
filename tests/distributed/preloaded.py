"""What every forked process would otherwise load for itself."""

import gc
from importlib import import_module

for name in (
    "torch._dynamo",
    "bertsmith.api.build",
    "bertsmith.api.pretrain",
    "bertsmith.api.profile",
    "bertsmith.report.compression.plots",
    "bertsmith.report.training_pages",
    "pytest",
    "tests.quick",
    "tests.tiny",
):
    import_module(name)
import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()
gc.set_threshold(100_000)
