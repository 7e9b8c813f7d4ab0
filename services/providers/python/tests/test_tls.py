import datetime
import ipaddress
from contextlib import closing

import grpc
import pytest
from client import code_of
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from grpc_health.v1 import health_pb2, health_pb2_grpc
from processes import Example

from farnode_provider import ProviderError
from farnode_provider.tls import Certificates


class Authority:
    def __init__(self, name):
        self.name, self.key = x509.Name.from_rfc4514_string(f"CN={name}"), ec.generate_private_key(ec.SECP256R1())
        self.pem = self._sign(self.name, self.key, x509.BasicConstraints(True, None))

    def _sign(self, subject, key, extension):
        now, hour = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(hours=1)
        builder = x509.CertificateBuilder(
            self.name, subject, key.public_key(), x509.random_serial_number(), now - hour, now + hour
        )
        return builder.add_extension(extension, False).sign(self.key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def issue(self, *names):
        """The common name is an allowed one, and must count for nothing."""
        key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=farnode-sync")
        sans = x509.SubjectAlternativeName(x509.DNSName(name) if isinstance(name, str) else name for name in names)
        return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), self._sign(subject, key, sans)

    def client(self, *names):
        return grpc.ssl_channel_credentials(self.pem, *self.issue(*names))

    def install(self, directory):
        key, cert = self.issue(x509.IPAddress(ipaddress.ip_address("127.0.0.1")))
        for name, content in {"key": key, "cert": cert, "ca": self.pem}.items():
            (directory / name).write_bytes(content)


def serving(directory, authority, *flags):
    authority.install(directory)
    files = {f"FARNODE_TLS_{name.upper()}_FILE": str(directory / name) for name in ("cert", "key", "ca")}
    return closing(Example(directory, "--listen", "127.0.0.1:0", *flags, **files))


def ping(example, credentials):
    client = example.connect(credentials)
    with client.channel:
        return code_of(client.Ping)


def test_only_allowed_dns_names_of_the_authority_get_in(directory):
    ours, theirs = Authority("ours"), Authority("theirs")
    with serving(directory, ours) as example:
        assert ping(example, ours.client("farnode-sync")) == "OK"
        assert ping(example, ours.client("other", "farnode-admin")) == "OK"
        assert ping(example, ours.client("farnode-taint")) == "PERMISSION_DENIED"
        assert ping(example, ours.client(x509.UniformResourceIdentifier("farnode-sync"))) == "PERMISSION_DENIED"
        assert ping(example, grpc.ssl_channel_credentials(ours.pem, *theirs.issue("farnode-sync"))) == "UNAVAILABLE"
        assert ping(example, grpc.ssl_channel_credentials(ours.pem)) == "UNAVAILABLE"
        assert ping(example, None) == "UNAVAILABLE"
        stranger = example.connect(ours.client("stranger"))
        assert code_of(stranger.WatchPods) == "PERMISSION_DENIED"
        health = health_pb2_grpc.HealthStub(stranger.channel)
        assert code_of(lambda: health.Check(health_pb2.HealthCheckRequest(), timeout=30)) == "PERMISSION_DENIED"


def test_allow_peer_replaces_the_default(directory):
    ours = Authority("ours")
    with serving(directory, ours, "--allow-peer", "a") as example:
        assert [ping(example, ours.client(name)) for name in ("a", "farnode-sync")] == ["OK", "PERMISSION_DENIED"]


def test_files_are_reloaded_once_they_fit_together(directory):
    old, new = Authority("old"), Authority("new")
    with serving(directory, old) as example:
        connected = example.connect(old.client("farnode-sync"))
        connected.Ping()
        (directory / "key").write_bytes(new.issue("half")[0])
        assert ping(example, old.client("farnode-sync")) == "OK"
        new.install(directory)
        assert ping(example, new.client("farnode-sync")) == "OK"
        assert ping(example, grpc.ssl_channel_credentials(new.pem, *old.issue("farnode-sync"))) == "UNAVAILABLE"
        assert code_of(connected.Ping) == "OK"
        assert "keeping the certificates in use" in example.log.read_text()


@pytest.mark.parametrize("name", ["cert", "key", "ca"])
def test_a_bad_file_is_named(directory, name):
    Authority("ours").install(directory)
    files = [directory / each for each in ("cert", "key", "ca")]
    (directory / name).write_text("nonsense")
    with pytest.raises(ProviderError, match=f"{directory / name} .*PEM"):
        Certificates(*files)
    (directory / name).unlink()
    with pytest.raises(ProviderError, match=f"cannot read {directory / name}"):
        Certificates(*files)
