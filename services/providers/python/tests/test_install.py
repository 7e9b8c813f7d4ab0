import sys
from contextlib import closing

from newcomer import SUBDIRECTORY, copy_of_checkout, offline
from processes import Example, run


def test_pip_installs_it_from_a_git_url(directory):
    checkout = copy_of_checkout(directory)
    git = ["git", "-C", checkout, "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
    for step in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
        run(*git, *step)
    site, url = directory / "site", f"git+{checkout.as_uri()}#subdirectory={SUBDIRECTORY}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, url, env=offline())
    for name in "py.typed", "api/pod_pb2.pyi", "example/supervisor.py":
        assert (site / "farnode_provider" / name).exists()
    with closing(Example(directory, PYTHONPATH=str(site))) as example:
        assert example.client.GetInfo().name == "python-processes"
