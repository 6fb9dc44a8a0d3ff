"""Says what to install where the light install, which only runs models, lacks a package."""

from importlib.util import find_spec

from bertsmith.errors import InputError

# The modules that pyproject.toml brings and runtime/pyproject.toml does not.
FULL_INSTALL = (
    "torch", "transformers", "jinja2", "matplotlib", "numba", "onnx", "pyarrow", "scipy", "sentencex", "sklearn",
)  # fmt: skip


def require_full_install(needed_by: str) -> None:
    if missing := next((name for name in FULL_INSTALL if not find_spec(name)), None):
        raise InputError(
            f"{needed_by} needs the full install of bertsmith, and {missing} is missing here. Run `pip install .` in "
            "bertsmith's repository, or install its git URL without #subdirectory=runtime."
        )


def require_pyarrow(needed_by: str) -> None:
    if not find_spec("pyarrow"):
        raise InputError(f"{needed_by}: Parquet needs pyarrow, which is not installed. Run: pip install pyarrow")
