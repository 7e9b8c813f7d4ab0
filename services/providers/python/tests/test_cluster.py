"""The real control plane. "Write a provider" starts it, and the example borrows it before the page's last step."""

import json
import os
import re
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from client import until
from newcomer import copy_of_checkout, offline
from processes import REPOSITORY, Example, end, farnode, run

PAGE = (REPOSITORY / "docs/write-a-provider.md").read_text()


@pytest.fixture(scope="module")
def example():
    with (
        tempfile.TemporaryDirectory(prefix="farnode-", ignore_cleanup_errors=True) as directory,
        closing(Example(Path(directory))) as example,
    ):
        yield example


@pytest.fixture(scope="module")
def tutorial(example):
    """Runs the page's steps in one shell, in an empty directory. Yields the directory above that, before the last."""
    *steps, clean_up = [
        text if language == "sh" else f"cat > provider.py <<'END'\n{text}END\n"
        for language, text in re.findall(r"^```(sh|python)\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)
    ]
    directory = example.state.parent
    empty, tools, output, paused = (directory / name for name in ("empty", "bin", "output", "paused"))
    empty.mkdir()
    tools.mkdir()
    (tools / "farnode").write_text(
        f'#!/bin/sh\n[ "$1" != dev ] || set -- "$@" --provider python={example.address}\nexec "{farnode()}" "$@"\n'
    )
    (tools / "farnode").chmod(0o755)
    env = offline(CHECKOUT=str(copy_of_checkout(directory)), PATH=f"{tools}:{os.environ['PATH']}")
    on_exit = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"
    script = "".join([on_exit, *steps, f"touch {paused}; read\n", clean_up])
    with output.open("w") as file:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=empty,
            env=env,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        until(lambda: paused.exists() or shell.poll() is not None, 240)
        assert paused.exists(), output.read_text()
        yield directory
        shell.communicate(b"\n", 60)
        assert shell.returncode == 0, output.read_text()
    finally:
        try:
            end(shell)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


@pytest.fixture
def kubectl(tutorial):
    export = re.search("export KUBECONFIG.*", (tutorial / "empty/my-provider/dev.log").read_text())[0]
    return lambda *args, **more: run("sh", "-c", f'{export}; exec kubectl "$@"', "sh", *args, **more)


def test_the_tutorial_prints_what_it_promises(tutorial):
    assert re.search(r"That prints `(.+?)`", PAGE)[1] in (tutorial / "output").read_text().splitlines()


def test_a_job_completes_across_a_kill_of_the_provider_and_kubectl_reads_its_logs(kubectl, example):
    directory = example.state.parent
    script = f"echo $GREETING; until [ -e {directory}/go ]; do sleep 0.1; done; echo bye"
    env = [{"name": "GREETING", "valueFrom": {"secretKeyRef": {"name": "words", "key": "greeting"}}}]
    spec = {
        "restartPolicy": "Never",
        "nodeSelector": {"farnode.dev/provider": "python"},
        "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
        "containers": [{"name": "main", "image": "none", "command": ["sh", "-c", script], "env": env}],
    }
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "work"}, "spec": {"template": {"spec": spec}}}
    kubectl("create", "secret", "generic", "words", "--from-literal=greeting=hunter2")
    kubectl("apply", "-f", "-", input=json.dumps(job))
    kubectl("wait", "--for=jsonpath={.status.ready}=1", "--timeout=60s", "job/work")
    assert "hunter2" not in example.log.read_text()

    example.kill()
    (directory / "go").touch()
    example.start()
    kubectl("wait", "--for=condition=complete", "--timeout=60s", "job/work")
    assert kubectl("get", "pods", "-l", "job-name=work", "-o", "jsonpath={.items[*].spec.nodeName}") == "python"
    assert kubectl("logs", "job/work") == "hunter2\nbye\n"
    assert re.fullmatch(r"\d{4}-\S+Z bye\n", kubectl("logs", "job/work", "--tail=1", "--timestamps"))

    kubectl("delete", "job", "work")
    until(lambda: not example.client.snapshot())
    assert not list(example.state.glob("pods/*"))
