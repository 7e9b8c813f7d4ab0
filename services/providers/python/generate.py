"""Writes src/farnode_provider/api from the protos. With --check, only says whether it is fresh.

Run it with the versions in requirements-dev.txt: the output depends on them.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROTOS = HERE.parents[2] / "proto"
PACKAGE = Path("farnode/provider/v1")
TARGET = HERE / "src/farnode_provider/api"


def generate() -> dict[str, str]:
    sources = sorted(str(path) for path in (PROTOS / PACKAGE).glob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", f"--python_out={out}", f"--pyi_out={out}"]
        subprocess.run([*protoc, *sources], check=True)
        files = {path.name: relocate(path.read_text()) for path in (Path(out) / PACKAGE).iterdir()}
    imports = "".join(f"from .{Path(source).stem}_pb2 import *\n" for source in sources)
    return files | {"__init__.py": f'"""The messages of farnode.provider.v1. Written by generate.py."""\n\n{imports}'}


def relocate(code: str) -> str:
    """Moves the modules into our package. The descriptors keep their names, which reflection serves."""
    code = code.replace("from farnode.provider.v1 import", "from farnode_provider.api import")
    return code.replace("(DESCRIPTOR, 'farnode.provider.v1.", "(DESCRIPTOR, 'farnode_provider.api.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    wanted = generate()
    present = {path.name: path.read_text() for path in TARGET.glob("*.py*")}
    stale = sorted(name for name in wanted.keys() | present.keys() if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"stale generated code: {', '.join(stale)}; run `{sys.executable} {HERE / 'generate.py'}`")
    TARGET.mkdir(exist_ok=True)
    for name in stale:
        if name in wanted:
            (TARGET / name).write_text(wanted[name])
        else:
            (TARGET / name).unlink()


if __name__ == "__main__":
    main()
