"""Runs one container, and outlives the provider. Signals come in on stdin; timed output goes to stdout."""

import json
import os
import time
from base64 import b64encode
from pathlib import Path
from select import select
from subprocess import DEVNULL, PIPE, Popen


def record(data: bytes) -> None:
    os.write(1, b"%d %s\n" % (time.time_ns(), b64encode(data)))


command, env, cwd = json.loads(Path("request").read_text())
os.fsync(os.open("job", os.O_CREAT | os.O_EXCL, 0o600))  # Only a run's first supervisor gets past this line.
output, sink = os.pipe()
try:
    child = Popen(command, env=env, cwd=cwd, stdin=DEVNULL, stdout=sink, stderr=sink, start_new_session=True)
except (OSError, ValueError) as error:
    record(f"cannot start: {error}\n".encode())
    code: int | None = 127
else:
    guard = Popen(f"read _; kill -9 -{child.pid}", shell=True, stdin=PIPE)  # However we end, the group ends too.
    while (code := child.poll()) is None:
        for ready in select([0, output], [], [], 0.1)[0]:
            if ready == output:
                record(os.read(output, 1 << 16))
            else:
                os.killpg(child.pid, os.read(0, 1)[0])
    if select([output], [], [], 0)[0]:
        record(os.read(output, 1 << 20))  # One read empties a pipe.
os.symlink(str(code), "exit")  # Unlike a file, a link is never half written.
