import subprocess
import sys


def test_importing_loads_neither_torch_nor_matplotlib():
    names = ("card", "compression.page", "profile.page", "summary", "training_pages")
    code = f"import sys, {', '.join(f'bertsmith.report.{name}' for name in names)}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "matplotlib"} & set(modules)
