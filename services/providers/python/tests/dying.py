"""The example, killed at the Nth step that leaves a trace on disk or starts a process. DIE_AT is N."""

import itertools
import os
import runpy
import signal
import sys

steps = itertools.count(1)


def before(event, arguments):
    is_step = event == "subprocess.Popen" or (
        event in ("open", "os.mkdir", "os.rename") and "/pods/a" in str(arguments)
    )
    if is_step and next(steps) == int(os.environ["DIE_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(before)
runpy.run_module("farnode_provider.example")
