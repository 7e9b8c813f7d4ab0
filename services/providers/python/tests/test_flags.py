import os

import pytest

from farnode_provider import Flags


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FARNODE_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("--listen 0.0.0.0:1", "0.0.0.0:1 is not loopback"),
        ("--listen [::]:1 --insecure=false", "is not loopback"),
        ("--listen provider.example:1", "is not loopback"),
        ("--listen 7450", "neither HOST:PORT nor unix:PATH"),
        ("--listen unix:", "neither HOST:PORT nor unix:PATH"),
        ("--listen localhost:65536", "neither HOST:PORT nor unix:PATH"),
        ("--tls-cert-file c", "also needs --tls-key-file and --tls-ca-file"),
        ("--insecure=perhaps", "neither true nor false"),
    ],
)
def test_bad_flags_name_their_fault(argv, cause, capsys):
    with pytest.raises(SystemExit):
        Flags().parse(argv.split())
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "argv",
    [
        "[::1]:1",
        "localhost:1",
        "unix:/a/b",
        "0.0.0.0:1 --insecure",
        "0.0.0.0:1 --tls-cert-file c --tls-key-file k --tls-ca-file a",
    ],
)
def test_addresses_that_are_allowed(argv):
    assert str(Flags().parse(["--listen", *argv.split()]).listen) == argv.split()[0]


def test_flags_override_variables(monkeypatch):
    assert Flags().parse([]).allow_peer == {"farnode-node-controller", "farnode-sync", "farnode-admin"}
    for name, value in {"LISTEN": "0.0.0.0:1", "INSECURE": "true", "ALLOW_PEER": "a,b"}.items():
        monkeypatch.setenv(f"FARNODE_{name}", value)
    options = Flags().parse([])
    assert (str(options.listen), options.allow_peer) == ("0.0.0.0:1", {"a", "b"})
    options = Flags().parse(["--listen", "unix:///s", "--allow-peer", "c,d", "--allow-peer", "e"])
    assert (str(options.listen), options.allow_peer) == ("unix:/s", {"c", "d", "e"})
