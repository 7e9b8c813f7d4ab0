"""Exec, attach and port-forward over WebSockets, through a real API server.

Usage: websocket_checks.py GROUP NAMESPACE NODE. The pod has the node's name, and `SERVERS` in
mod.rs says what it runs. The official client speaks only the binary protocols, so the others go
through the WebSocket library that it is built on.
"""

import base64
import faulthandler
import json
import struct
import sys
import zlib
from pathlib import Path
from urllib.parse import urlencode

import websocket
from kubernetes import client, config
from kubernetes.stream import portforward, stream

GROUP, NAMESPACE, NODE = sys.argv[1:]
POD = NODE
STDIN, STDOUT, STDERR, STATUS, RESIZE = range(5)
ECHO, GATED, DEAF, FLOOD, KEEPER, CLOSED = range(80, 86)
MIB = 1 << 20
EVERY_BYTE = bytes(range(256))

V5 = "v5.channel.k8s.io"
V4 = "v4.channel.k8s.io"
V4_BASE64 = "v4.base64.channel.k8s.io"
V1 = "channel.k8s.io"
V1_BASE64 = "base64.channel.k8s.io"
TUNNEL = "SPDY/3.1+portforward.k8s.io"

config.load_kube_config()
API = client.CoreV1Api()
SETTINGS = API.api_client.configuration
POD_URL = f"{SETTINGS.host}/api/v1/namespaces/{NAMESPACE}/pods/{POD}"
# This API server translates version 5 and the tunnel, so only a direct client shows them to a node.
NODE_URL = f"https://127.0.0.1:{API.read_node(NODE).status.daemon_endpoints.kubelet_endpoint.port}"
UID = API.read_namespaced_pod(POD, NAMESPACE).metadata.uid


def same(found, expected):
    assert found == expected, f"expected {expected!r:.300}, found {found!r:.300}"


def start(script, protocol=V4, **options):
    """An exec by the official client."""
    api_client = client.ApiClient()
    api_client.set_default_header("sec-websocket-protocol", protocol)
    call = client.CoreV1Api(api_client).connect_get_namespaced_pod_exec
    options = {"stdout": True, "stderr": True, "_preload_content": False, **options}
    session = stream(call, POD, NAMESPACE, command=["sh", "-c", script], **options)
    same(session.subprotocol, protocol)
    return session


def shell(script):
    session = start(script)
    session.run_forever()
    same(session.returncode, 0)
    return session.read_stdout()


def forward(*ports):
    """A port-forward by the official client."""
    listed = ",".join(map(str, ports))
    return portforward(API.connect_get_namespaced_pod_portforward, POD, NAMESPACE, ports=listed)


def read_exactly(sock, count):
    data = bytearray()
    while len(data) < count:
        more = sock.recv(count - len(data))
        assert more, f"the connection ended after {len(data)} of {count} bytes"
        data += more
    return bytes(data)


def check_echo(sock):
    sock.sendall(EVERY_BYTE)
    same(read_exactly(sock, 256), EVERY_BYTE)


def dial(url, query, protocol):
    tls = {
        "ca_certs": SETTINGS.ssl_ca_cert,
        "certfile": SETTINGS.cert_file,
        "keyfile": SETTINGS.key_file,
    }
    url = f"{url.replace('https', 'wss', 1)}?{urlencode(query, doseq=True)}"
    offered = [protocol] if protocol else None
    return websocket.create_connection(url, subprotocols=offered, sslopt=tls)


def refusal(url, query, protocol):
    """The status code of a handshake that fails."""
    try:
        dial(url, query, protocol)
    except websocket.WebSocketBadStatusException as error:
        return error.status_code
    raise AssertionError(f"{url} took {protocol}")


class Channels:
    """A client of any of the protocols with channels. With `None` it names no protocol."""

    def __init__(self, url, query, protocol):
        self.socket = dial(url, query, protocol)
        self.is_base64 = protocol in (V1_BASE64, V4_BASE64)

    def send(self, channel, data):
        if self.is_base64:
            self.socket.send(str(channel) + base64.b64encode(data).decode())
        else:
            self.socket.send_binary(bytes([channel]) + data)

    def receive(self):
        """The next channel and data, or `None` after a normal closure."""
        opcode, data = self.socket.recv_data()
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            same(data, struct.pack(">H", 1000))
            return None
        if self.is_base64:
            same(opcode, websocket.ABNF.OPCODE_TEXT)
            return data[0] - ord("0"), base64.b64decode(data[1:], validate=True)
        same(opcode, websocket.ABNF.OPCODE_BINARY)
        return data[0], data[1:]

    def expect(self, channel, expected):
        """Reads up to these bytes on the channel, and skips the other channels."""
        data = b""
        while len(data) < len(expected):
            number, more = self.receive()
            data += more if number == channel else b""
        same(data, expected)

    def rest(self):
        """All that each channel brings until the server closes."""
        channels = {}
        while message := self.receive():
            number, data = message
            channels[number] = channels.get(number, b"") + data
        return channels


def official_exec():
    for protocol in (V5, V4, V1):
        script = 'read -r line; echo "out $line"; echo err >&2; exit 3'
        session = start(script, protocol, stdin=True)
        session.write_stdin("in\n")
        session.run_forever()
        same((session.read_stdout(), session.read_stderr()), ("out in\n", "err\n"))
        if protocol == V1:
            assert "non-zero exit code: 3" in session.read_channel(STATUS)
        else:
            same(session.returncode, 3)

    script = 'until [ "$(stty size)" = "24 99" ]; do sleep 0.1; done 2> /dev/null; echo resized'
    terminal = start(script, V1, stdin=True, tty=True)
    terminal.write_channel(RESIZE, json.dumps({"Width": 99, "Height": 24}))
    terminal.run_forever()
    same(terminal.read_stdout(), "resized\r\n")


def official_attach():
    options = {"stdin": True, "stdout": True, "_preload_content": False}
    session = stream(API.connect_get_namespaced_pod_attach, POD, NAMESPACE, **options)
    session.write_stdin("python\n")
    same(session.readline_stdout(), "heard python")
    session.close()


def official_port_forward():
    forwarded = forward(CLOSED, ECHO)
    same(forwarded.socket(CLOSED).recv(1), b"")
    assert f"port {CLOSED}" in forwarded.error(CLOSED), forwarded.error(CLOSED)
    check_echo(forwarded.socket(ECHO))
    same(forwarded.error(ECHO), None)
    forwarded.close()


def what_was_sent_before_closing_arrives():
    """This is how programs copy a file in: before version 5 they cannot close stdin."""
    for protocol in (V4, V5):
        file = f"/tmp/{protocol}"
        session = start(f"wc -c > {file}", protocol, stdin=True)
        session.write_stdin(bytes(2 * MIB))
        session.close()
        same(shell(f"until [ -s {file} ]; do sleep 0.1; done; cat {file}"), f"{2 * MIB}\n")

    forwarded = forward(KEEPER)
    forwarded.socket(KEEPER).sendall(b"last words")
    forwarded.close()
    same(shell("until [ -s /tmp/kept ]; do sleep 0.1; done; cat /tmp/kept"), "last words")


def exec_and_attach_over_each_protocol():
    streams = {"stdin": 1, "stdout": 1, "stderr": 1}
    command = ["sh", "-c", "head -c 256; echo err >&2; exit 3"]
    for protocol in (None, V1, V1_BASE64, V4, V4_BASE64):
        session = Channels(f"{POD_URL}/exec", {**streams, "command": command}, protocol)
        same(session.receive(), (STDOUT, b""))
        session.send(STDIN, EVERY_BYTE)
        output = session.rest()
        same((output[STDOUT], output[STDERR]), (EVERY_BYTE, b"err\n"))
        if protocol in (V4, V4_BASE64):
            same(json.loads(output[STATUS])["details"]["causes"][0]["message"], "3")
        else:
            assert output[STATUS].startswith(b"command terminated"), output

        session = Channels(f"{POD_URL}/attach", streams, protocol)
        session.send(STDIN, f"{protocol}\n".encode())
        session.expect(STDOUT, f"heard {protocol}\n".encode())
        session.socket.close()
    same(refusal(f"{POD_URL}/exec", {**streams, "command": "true"}, "v3.channel.k8s.io"), 403)


def version_5_and_paths_with_a_uid():
    query = {"input": 1, "output": 1, "command": "cat"}
    session = Channels(f"{NODE_URL}/exec/{NAMESPACE}/{POD}/{UID}/main", query, V5)
    session.send(STDIN, EVERY_BYTE)
    session.send(255, bytes([STDIN]))
    output = session.rest()
    same((output[STDOUT], json.loads(output[STATUS])["status"]), (EVERY_BYTE, "Success"))

    session = Channels(f"{NODE_URL}/attach/{NAMESPACE}/{POD}/{UID}/main", query, V5)
    session.send(STDIN, b"uid\n")
    session.expect(STDOUT, b"heard uid\n")
    session.socket.close()

    same(refusal(f"{NODE_URL}/exec/{NAMESPACE}/{POD}/other/main", query, V5), 404)
    same(refusal(f"{NODE_URL}/portForward/{NAMESPACE}/{POD}/other", {"port": ECHO}, V4), 404)


def port_forward_over_each_protocol():
    for protocol in (None, V4, V4_BASE64):
        session = Channels(f"{POD_URL}/portforward", {"ports": f"{DEAF},{ECHO}"}, protocol)
        for channel, port in enumerate([DEAF, DEAF, ECHO, ECHO]):
            same(session.receive(), (channel, struct.pack("<H", port)))
        session.send(2, EVERY_BYTE)
        session.expect(2, EVERY_BYTE)
        session.socket.close()

    # The connection ends with its last port.
    session = Channels(f"{POD_URL}/portforward", {"ports": CLOSED}, V4)
    assert f"port {CLOSED}".encode() in session.rest()[1]
    same(refusal(f"{POD_URL}/portforward", {}, V4), 400)


def spdy_in_a_websocket():
    dictionary = Path(__file__).parents[3] / "services/lib/spdy/src/dictionary.bin"
    compressor = zlib.compressobj(zdict=dictionary.read_bytes())

    def opening(stream_id, stream_type):
        words = [b"streamtype", stream_type, b"port", b"%d" % ECHO, b"requestid", b"0"]
        block = struct.pack(">I", 3) + b"".join(struct.pack(">I", len(w)) + w for w in words)
        block = compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)
        return struct.pack(">HHIIIH", 0x8003, 1, 10 + len(block), stream_id, 0, 0) + block

    tunnel = dial(f"{NODE_URL}/portForward/{NAMESPACE}/{POD}/{UID}", {}, TUNNEL)
    data = struct.pack(">II", 3, 4) + b"ping"
    frames = opening(1, b"error") + opening(3, b"data") + data
    # A frame may be cut anywhere.
    tunnel.send_binary(frames[:5])
    tunnel.send_binary(frames[5:])
    received = b""
    while data not in received:
        received += tunnel.recv()
    tunnel.close()


def an_upload_that_stalls_holds_up_no_other():
    session = Channels(f"{POD_URL}/portforward", {"ports": f"{GATED},{DEAF},{ECHO}"}, V4)
    session.expect(4, struct.pack("<H", ECHO))
    session.send(0, bytes(4 * MIB))
    session.send(4, b"within")
    session.expect(4, b"within")

    # This is more than all buffers on the way hold, so the connection is cut, and only that one.
    for _ in range(40):
        session.send(2, bytes(MIB))
    # Behind the cluster provider the remote's node may cut it first, and that says nothing.
    if NODE == "local":
        session.expect(3, b"the pod has taken none of this connection's data for too long")
    session.send(4, b"beyond")
    session.expect(4, b"beyond")
    shell("echo > /tmp/gate")
    session.expect(0, b"%d\n" % (4 * MIB))
    session.socket.close()


def a_download_that_stalls_holds_up_no_other():
    session = Channels(f"{POD_URL}/portforward", {"ports": f"{FLOOD},{KEEPER},{ECHO}"}, V4)
    session.expect(4, struct.pack("<H", ECHO))
    # While the client reads nothing, the other connections still take what it sends.
    for _ in range(3):
        session.send(2, bytes(MIB))
    shell(f"until [ $(wc -c < /tmp/kept) = {3 * MIB} ]; do sleep 0.1; done")

    # Once it reads again, the endless download does not crowd them out.
    session.send(4, b"between")
    session.expect(4, b"between")
    session.socket.shutdown()


GROUPS = {
    "official": [
        official_exec,
        official_attach,
        official_port_forward,
        what_was_sent_before_closing_arrives,
    ],
    "protocols": [
        exec_and_attach_over_each_protocol,
        version_5_and_paths_with_a_uid,
        port_forward_over_each_protocol,
        spdy_in_a_websocket,
    ],
    "stalls": [an_upload_that_stalls_holds_up_no_other, a_download_that_stalls_holds_up_no_other],
}

# A check that hangs says where, shortly before the test gives up on this process.
faulthandler.dump_traceback_later(110, exit=True)
for check in GROUPS[GROUP]:
    check()
