"""A mock of Google Cloud Storage's JSON API, for gcsfs, ArrayRecord and TensorStore.

The server has a network namespace of its own, with loopback only, and its clients run inside that namespace. Orbax
builds one client for the real service whatever the environment says, and must not reach it.
"""

import base64
import contextlib
import email
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import google_crc32c

PORT, BUCKET = 9023, "bucket"
URL = f"http://127.0.0.1:{PORT}"
UNSHARE = ["unshare", "--map-root-user", "--net"]
CLIENT_ENVIRONMENT = {
    "STORAGE_EMULATOR_HOST": URL,
    "CLOUD_STORAGE_EMULATOR_ENDPOINT": URL,
    "TENSORSTORE_GCS_HTTP_URL": URL,
    "TENSORSTORE_GCS_BACKEND": "gcs",
    # No client may look for credentials on a metadata server.
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": f"127.0.0.1:{PORT}",
    "GCE_METADATA_ROOT": f"127.0.0.1:{PORT}",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "no_proxy": "*",
}
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def can_create_namespace():
    return bool(shutil.which("unshare")) and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


class MockBucket:
    """gs://bucket. Each object is a file in `directory`, under its percent-encoded name."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        self.request_log = self.directory.with_name(f"{self.directory.name}.requests")  # one byte for each request

    def get_path(self, name):
        return self.directory / quote(name, safe="")

    def list_names(self, prefix=""):
        return sorted(name for name in map(unquote, os.listdir(self.directory)) if name.startswith(prefix))

    def count_requests(self):
        return self.request_log.stat().st_size

    def upload_directory(self, directory, prefix):
        for path in filter(Path.is_file, Path(directory).rglob("*")):
            self.get_path(f"{prefix}/{path.relative_to(directory)}").write_bytes(path.read_bytes())

    @contextlib.contextmanager
    def serve(self, failure_period=0, latency=0.0):
        """Yields the prefix of a client's command. One request in `failure_period` gets the status 503."""
        command = [*UNSHARE, sys.executable, __file__, self.directory, str(failure_period), str(latency)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline(), "the server did not start"
                variables = [f"{name}={value}" for name, value in CLIENT_ENVIRONMENT.items()]
                nsenter = ["nsenter", f"--target={server.pid}", "--user", "--net", "--preserve-credentials"]
                yield [*nsenter, "env", *variables]
            finally:
                server.kill()


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, 2**17
    request_numbers, lock, uploads = itertools.count(1), threading.Lock(), {}

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_log.write(b".")
        time.sleep(self.server.latency)
        if self.server.failure_period and next(self.request_numbers) % self.server.failure_period == 0:
            status, content, headers = make_error(503)
        else:
            with self.lock:
                status, content, headers = self.dispatch(self.command, self.path, body)
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response_only(status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def dispatch(self, method, url, body):
        url = urlsplit(url)
        query, parts = dict(parse_qsl(url.query)), url.path.partition("/v1/b/")[2].split("/")
        if url.path.startswith("/batch"):
            return self.run_batch(body)
        if parts[0] != BUCKET:
            return make_error(403)
        if url.path.startswith("/upload"):
            return self.upload(query, body)
        if parts[1:] in ([], [""]):
            return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
        if parts[2:] in ([], [""]):
            return self.list_objects(query)
        name = unquote(parts[2])
        path = self.server.bucket.get_path(name)
        if not path.exists() or query.get("generation", get_generation(path)) != get_generation(path):
            return make_error(404)
        if query.get("ifGenerationNotMatch") == get_generation(path):
            return 304, b"", {}
        if query.get("ifGenerationMatch", get_generation(path)) != get_generation(path):
            return make_error(412)
        if method == "DELETE":
            path.unlink()
            return 204, b"", {}
        if method == "POST":  # rewriteTo, copyTo or moveTo
            status, resource, _ = self.write_object(unquote(parts[-1]), path.read_bytes(), {})
            if parts[3] == "moveTo":
                path.unlink()
            return status, {"done": True, "resource": resource} if parts[3] == "rewriteTo" else resource, {}
        return self.download(path) if query.get("alt") == "media" else (200, self.describe_object(name), {})

    def describe_object(self, name):
        path = self.server.bucket.get_path(name)
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(path.stat().st_mtime))
        fields = {"name": name, "size": str(path.stat().st_size), "generation": get_generation(path)}
        return fields | {"kind": "storage#object", "bucket": BUCKET, "updated": timestamp, "timeCreated": timestamp}

    def list_objects(self, query):
        prefix, delimiter, children = query.get("prefix", ""), query.get("delimiter"), {}
        for name in self.server.bucket.list_names(prefix):
            is_nested = delimiter and delimiter in name[len(prefix) :]
            children[name[: name.index(delimiter, len(prefix)) + 1] if is_nested else name] = is_nested
        names = [name for name in children if name > query.get("pageToken", "")]
        page = names[: min(1000, int(query.get("maxResults", 1000)))]
        listing = {
            "kind": "storage#objects",
            "items": [self.describe_object(name) for name in page if not children[name]],
            "prefixes": [name for name in page if children[name]],
            "nextPageToken": page[-1] if page != names else None,
        }
        return 200, {key: value for key, value in listing.items() if value}, {}

    def download(self, path):
        size, headers = path.stat().st_size, {"x-goog-generation": get_generation(path)}
        if "Range" not in self.headers:
            return 200, path.read_bytes(), headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, stop = (int(first), min(size, int(last or size) + 1)) if first else (max(0, size - int(last)), size)
        if start >= size:
            return make_error(416)
        with path.open("rb") as file:
            data = os.pread(file.fileno(), stop - start, start)
        return 206, data, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}

    def upload(self, query, body):
        if "upload_id" in query:
            name, conditions, data = self.uploads[query["upload_id"]]
            span, total_size = self.headers["Content-Range"].removeprefix("bytes ").split("/")
            data[len(data) if span == "*" else int(span.split("-")[0]) :] = body
            if total_size == "*" or len(data) < int(total_size):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            return self.write_object(name, data, conditions)
        if query["uploadType"] == "resumable":
            upload_id = str(len(self.uploads))
            self.uploads[upload_id] = query.get("name") or json.loads(body)["name"], query, bytearray()
            return 200, b"", {"Location": f"{URL}/upload/storage/v1/b/{BUCKET}/o?upload_id={upload_id}"}
        if query["uploadType"] == "multipart":
            boundary = b"--" + self.headers.get_boundary().encode()
            newline = b"\r\n" if body.lstrip().startswith(boundary + b"\r") else b"\n"
            metadata, data = (part.split(newline * 2, 1)[1].removesuffix(newline) for part in body.split(boundary)[1:3])
            return self.write_object(json.loads(metadata)["name"], data, query)
        return self.write_object(query["name"], body, query)

    def write_object(self, name, data, conditions):
        path = self.server.bucket.get_path(name)
        if conditions.get("ifGenerationMatch", get_generation(path)) != get_generation(path):
            return make_error(412)
        path.write_bytes(data)
        os.utime(path, ns=(time.time_ns(),) * 2)  # the file system's own clock is too coarse for a generation
        digests = {"md5Hash": hashlib.md5(data).digest(), "crc32c": google_crc32c.Checksum(bytes(data)).digest()}
        return 200, self.describe_object(name) | {key: base64.b64encode(digests[key]).decode() for key in digests}, {}

    def run_batch(self, body):
        message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
        response = ""
        for part in message.get_payload():
            status = self.dispatch(*part.get_payload().split()[:2], b"")[0]
            headers = f"Content-Type: application/http\r\nContent-ID: <response-{part['Content-ID'][1:]}"
            response += f"--batch\r\n{headers}\r\n\r\nHTTP/1.1 {status} {self.responses[status][0]}\r\n\r\n\r\n"
        return 200, f"{response}--batch--\r\n".encode(), {"Content-Type": "multipart/mixed; boundary=batch"}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may close a download early
            super().handle_error(request, client_address)


def get_generation(path):
    return str(path.stat().st_mtime_ns) if path.exists() else "0"


def make_error(status):
    return status, {"error": {"code": status, "message": BaseHTTPRequestHandler.responses[status][0]}}, {}


def main(directory, failure_period, latency):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with Server(("127.0.0.1", PORT), RequestHandler) as server:
        server.bucket = MockBucket(directory)
        server.request_log = server.bucket.request_log.open("wb", buffering=0)
        server.failure_period, server.latency = int(failure_period), float(latency)
        print("listening", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
