"""A real S3 server on loopback, and a gateway in front of it that counts and breaks requests."""

import contextlib
import http.client
import http.server
import json
import shutil
import socket
import subprocess
import sys
import threading
import time

import boto3
import botocore.config
import botocore.exceptions

HOST, BUCKET = "127.0.0.1", "shop"
KEYS = {"access_key_id": "AKIDWRITER7Q2M", "secret_access_key": "hush/3k9+Zr1writer"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _seaweed(folder, port):
    keys = {"accessKey": KEYS["access_key_id"], "secretKey": KEYS["secret_access_key"]}
    writer = {"name": "writer", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [writer]}))
    names = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = zip([*names, "s3.port.grpc"], free_ports(7), strict=True)
    return [
        *("weed", "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
        *("-s3", f"-s3.port={port}", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"),
        *(f"-{name}={number}" for name, number in ports),
    ]


def client(port):
    return boto3.client(
        "s3",
        endpoint_url=f"http://{HOST}:{port}",
        region_name="us-east-1",
        config=botocore.config.Config(retries={"max_attempts": 0}, defaults_mode="legacy"),
        **{f"aws_{key}": value for key, value in KEYS.items()},
    )


@contextlib.contextmanager
def server(folder):
    """Gives the port of SeaweedFS if `weed` is on the path, and otherwise of moto's server."""
    (port,) = free_ports(1)
    moto = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
    command = _seaweed(folder, port) if shutil.which("weed") else moto
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        s3, deadline = client(port), time.monotonic() + 120
        while True:
            try:
                if not s3.list_buckets().get("Buckets"):
                    s3.create_bucket(Bucket=BUCKET)
                s3.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
                break
            except botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError:
                alive = process.poll() is None and time.monotonic() < deadline
                assert alive, (folder / "log").read_text()
                time.sleep(0.2)
        yield port
    finally:
        process.kill()
        process.wait()


# moto checks a condition and then writes, in two steps. Real stores do both at once.
_conditional = threading.Lock()
HANG_UP = object()


class Gateway:
    """`before(request)` can change a request, wait, or answer with (status, body) or `HANG_UP`.

    `after(request)` runs once the server has acted, and can lose its answer with `HANG_UP`.
    """

    def __init__(self, upstream):
        self.upstream, self.port, self.requests = upstream, 0, []
        self.before = self.after = lambda request: None
        self.start()

    @property
    def options(self):
        return {"endpoint": f"http://{HOST}:{self.port}", "region": "us-east-1", **KEYS}

    def start(self):
        self._server = _Server((HOST, self.port), _Relay)
        self._server.gateway, self._server.stopped = self, False
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        """New connections are refused, and open ones are dropped."""
        self._server.stopped = True
        self._server.shutdown()
        self._server.server_close()


class OneWriteASecond:
    """A gateway's `before` that refuses writes as Cloudflare R2 does: a key takes one a second."""

    def __init__(self):
        self.refused, self._written, self._lock = 0, {}, threading.Lock()

    def __call__(self, request):
        if request.command not in ("PUT", "DELETE"):
            return None
        with self._lock:
            now = time.monotonic()
            if now - self._written.get(request.path, -1) < 1:
                self.refused += 1
                return 429, b"<Error><Code>TooManyRequests</Code><Message>Slow</Message></Error>"
            self._written[request.path] = now
        return None


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        gateway = self.server.gateway
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        gateway.requests.append((self.command, self.path))
        answer = HANG_UP if self.server.stopped else gateway.before(self)
        if answer is None:
            answer = self.forward(gateway.upstream)
            answer = gateway.after(self) or answer
        if answer is HANG_UP:
            self.close_connection = True
            return
        status, body, *headers = answer
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        sizes = [value for name, value in headers if name.lower() == "content-length"]
        self.send_header("Content-Length", sizes[0] if sizes else len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def forward(self, port):
        conditional = "If-Match" in self.headers or "If-None-Match" in self.headers
        with (
            _conditional if conditional else contextlib.nullcontext(),
            contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection,
        ):
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            return response.status, response.read(), *response.getheaders()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
