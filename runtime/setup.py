"""Points the build at the repository's source. An sdist cannot reach outside itself, so it is given the files."""

import shutil
from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.sdist import sdist

SOURCE = "src" if Path("PKG-INFO").exists() else "../src"


class SdistWithSource(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, [name for name in files if not name.startswith("..")])
        package, caches = Path(SOURCE, "bertsmith"), shutil.ignore_patterns("__pycache__")
        shutil.copytree(package, Path(base_dir, "src", "bertsmith"), ignore=caches, dirs_exist_ok=True)


setup(
    package_dir={"": SOURCE},
    packages=find_namespace_packages(SOURCE),
    cmdclass={"sdist": SdistWithSource},
    # pip would not replace a wheel with another of the same version. The full install's metadata lies in ../src.
    options={"egg_info": {"tag_build": "+runtime", "egg_base": "."}},
)
