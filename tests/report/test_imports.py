import subprocess
import sys


def test_importing_loads_neither_torch_nor_matplotlib():
    code = "import sys; from bertsmith.report import compress_page, profile_page, summary; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "matplotlib"} & set(modules)
