"""A model hub on the loopback interface, which serves folders as repositories."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)")
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(tree|revision)/.*)?")


@contextlib.contextmanager
def serve(root):
    """Yields the hub's address. `root/owner/name` is the repository "owner/name"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            body = _answer(root, path)
            self.send_response(404 if body is None else 200)
            if found := _FILE.fullmatch(path):
                self.send_header("X-Repo-Commit", _commit(found[1]))
            self.send_header("Content-Length", str(len(body or b"")))
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            else:
                self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _commit(repository):
    return hashlib.sha1(repository.encode()).hexdigest()


def _answer(root, path):
    if found := _FILE.fullmatch(path):
        file = root.joinpath(*found.groups())
        return file.read_bytes() if file.is_file() else None
    if not (found := _API.fullmatch(path)) or not (folder := root / found[1]).is_dir():
        return None
    files = {f.relative_to(folder).as_posix(): f for f in folder.rglob("*") if f.is_file()}
    if found[2] == "tree":
        entries = [
            {
                "type": "file",
                "path": name,
                "size": file.stat().st_size,
                "oid": hashlib.sha256(file.read_bytes()).hexdigest(),
            }
            for name, file in files.items()
        ]
        return json.dumps(entries).encode()
    siblings = [{"rfilename": name} for name in files]
    return json.dumps({"id": found[1], "sha": _commit(found[1]), "siblings": siblings}).encode()
