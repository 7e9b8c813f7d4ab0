"""What somebody who installs the package starts with."""

import shutil
import sys
from pathlib import Path

from processes import PACKAGE, environment

SUBDIRECTORY = "services/providers/python"


def copy_of_checkout(directory: Path) -> Path:
    """pip builds in place."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    shutil.copytree(PACKAGE, directory / "checkout" / SUBDIRECTORY, ignore=ignored)
    return directory / "checkout"


def offline(**more: str) -> dict[str, str]:
    """An environment in which pip needs no network, and the package is not yet on the path."""
    wheels = Path(sys.prefix, "wheels")
    assert wheels.is_dir(), "run the tests through ./check, which fetches the wheels that this one installs"
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    return environment(PYTHONPATH="", **pip, **more)
