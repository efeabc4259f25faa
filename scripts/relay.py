"""A relay in front of an S3 server on loopback. It adds latency, a cap on bandwidth and faults, and logs requests.

It runs in a process of its own, so that it shares no lock with ranks that are forked, and its CPU time is not theirs.
"""

import http.client
import json
import os
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DEFAULTS = {
    "latency": 0,
    "bytes_per_second": None,
    # Each is "reset", "cut", "stall", a status, or None for an honest answer.
    "faults": [],
    # Whether the faults come round again, or each happens once.
    "repeats": False,
    # Faults hit only requests of these methods, whose path and query contain `within`.
    "methods": ["GET", "HEAD"],
    "within": "",
}
PIECE_BYTES = 256 << 10


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def serve(command, port):
    """A server's process, once it listens."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return process
        time.sleep(0.05)
    raise RuntimeError(f"{command} ended before it listened.")


def variables_for(endpoint):
    """With these, every client goes to `endpoint` with dummy credentials, and looks for no others."""
    return {
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy-credential"),
        **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
        **dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"), endpoint),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Relay:
    """Steers the relay whose plain port is `port`."""

    def __init__(self, port):
        self.port = port

    @staticmethod
    def start(port, upstream_port, *tls):
        """Its process. `tls` is a second port, and the file with its certificate and key."""
        return serve([sys.executable, __file__, port, upstream_port, *tls], port)

    def _ask(self, settings):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("STEER", "/", json.dumps(settings))
        answer = json.load(connection.getresponse())
        connection.close()
        return answer

    def set(self, **settings):
        """Also empties the log, and restores the other settings."""
        self._ask({**DEFAULTS, **settings})

    def requests(self):
        """Each with its `method`, `path`, `range`, `fault`, `signed by`, and the `bytes` that have been sent."""
        return self._ask(None)

    def bytes_sent(self):
        return sum(request["bytes"] for request in self.requests())


@contextmanager
def s3_on_loopback():
    """The endpoint of a real S3 server, and a relay in front of it."""
    port, relay = free_port(), Relay(free_port())
    servers = [serve([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port)]
    try:
        servers.append(Relay.start(relay.port, port))
        yield f"http://127.0.0.1:{port}", relay
    finally:
        for server in servers:
            server.kill()
            server.wait()


class Link:
    def __init__(self, **settings):
        self.__dict__.update(settings)
        self.log, self.free_at, self.lock = [], 0.0, threading.Lock()

    def next_fault(self, method, path):
        with self.lock:
            if not self.faults or method not in self.methods or self.within not in path:
                return None
            fault = self.faults.pop(0)
            self.faults += [fault] * self.repeats
            return fault

    def wait_to_send(self, size):
        if self.bytes_per_second:
            with self.lock:
                due = self.free_at = max(self.free_at, time.monotonic()) + size / self.bytes_per_second
            time.sleep(max(0, due - time.monotonic()))


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    link = Link(**DEFAULTS)

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", int(sys.argv[2]))

    def log_message(self, *_):
        pass

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def begin_answer(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()

    def do_STEER(self):
        if settings := json.loads(self.body()):
            Handler.link = Link(**settings)
        log = json.dumps(self.link.log).encode()
        self.begin_answer(200, [("Content-Length", len(log))])
        self.wfile.write(log)

    def relay(self):
        link, body = self.link, self.body()
        fault = link.next_fault(self.command, self.path)
        entry = {"method": self.command, "path": self.path, "range": self.headers["Range"], "fault": fault, "bytes": 0}
        entry["signed by"] = self.headers.get("Authorization", "").partition("Credential=")[2].partition("/")[0]
        link.log.append(entry)
        time.sleep(link.latency)
        # A status is a whole answer. To hang up after it would fail the client's next request with another fault.
        self.close_connection = isinstance(fault, str)
        if isinstance(fault, int):
            self.begin_answer(fault, [("Content-Length", 0)])
        elif fault == "stall":
            # Until the client gives up.
            self.rfile.read(1)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        else:
            self.pass_on(body, link, entry)

    def pass_on(self, body, link, entry):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        if self.headers.get("Authorization", "").startswith("Bearer"):
            # Google's client speaks S3's XML, with another kind of login, and with the slashes of a key escaped.
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
            headers["Authorization"] = "AWS4-HMAC-SHA256 Credential=dummy/20200101/us-east-1/s3/aws4_request"
            self.path = self.path.replace("%2F", "/")
        self.upstream.request(self.command, self.path, body or None, headers)
        answer = self.upstream.getresponse()
        data = memoryview(answer.read())
        length = [] if answer.getheader("Content-Length") else [("Content-Length", len(data))]
        self.begin_answer(answer.status, answer.getheaders() + length)
        data = data[: len(data) // 2] if entry["fault"] == "cut" else data
        for piece in (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES)):
            link.wait_to_send(len(piece))
            entry["bytes"] += len(piece)
            self.wfile.write(piece)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def handle(self):
        with suppress(OSError):
            super().handle()


def main(port, _, tls_port=None, certificate=None):
    ThreadingHTTPServer.request_queue_size = 512
    if tls_port:
        secure = ThreadingHTTPServer(("127.0.0.1", int(tls_port)), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=secure.serve_forever).start()
    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
