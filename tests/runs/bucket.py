"""A stand-in for Cloud Storage's JSON API on loopback: whole objects, with no appends or locks."""

import base64
import contextlib
import email
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}  # name → (bytes, generation)
        self.uploads, self.generations, self.lock = {}, itertools.count(1), threading.Lock()
        self.overtakers = {}  # (method, name) → bytes that a rival stores just before that request

    def environment(self):
        """Sends each client here, and keeps it from looking for credentials anywhere."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/absent",
            "GOOGLE_CLOUD_PROJECT": "test",
            "NO_GCE_CHECK": "true",
        }

    def describe(self, name):
        data, generation = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            **dict.fromkeys(["updated", "timeCreated"], "2026-01-01T00:00:00.000Z"),
        }

    def listing(self, prefix, delimiter):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        return {
            "kind": "storage#objects",
            "items": [self.describe(name) for name in names if name not in deeper],
            "prefixes": sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper}),
        }


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, data, headers = self.answer(
                url.path, dict(urllib.parse.parse_qsl(url.query)), body
            )
        if status >= 400:
            data = {"error": {"code": status, "message": self.responses[status][0]}}
        data = json.dumps(data).encode() if isinstance(data, dict) else data
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        with contextlib.suppress(ConnectionError):  # a client may drop a read that it has cancelled
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, path, query, body):
        store = self.server
        if path.startswith("/resume/"):
            name, sent = store.uploads[path]
            sent += body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(sent) - 1}"}
            return self.put(name, bytes(sent))
        if not (parts := re.search(r"/b/bucket(/o)?(?:/(.*))?$", path)):
            return 404, None, {}
        name = urllib.parse.unquote(parts[2] or "") or query.get("name")
        if query.get("uploadType") == "resumable":
            place = f"/resume/{next(store.generations)}"
            store.uploads[place] = name or json.loads(body)["name"], bytearray()
            return 200, b"", {"Location": store.url + place}
        if query.get("uploadType") == "multipart":
            heading = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            message = email.message_from_bytes(heading + body)
            described, body = (part.get_payload(decode=True) for part in message.get_payload())
            name = json.loads(described)["name"]
        if not name:
            listed = store.listing(query.get("prefix", ""), query.get("delimiter"))
            return 200, listed if parts[1] else {"kind": "storage#bucket", "name": "bucket"}, {}

        if rival := store.overtakers.pop((self.command, name), None):
            self.put(name, rival)
        data, generation = store.objects.get(name, (None, 0))
        if data is None and self.command != "POST":
            return 404, None, {}
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, None, {}
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b"", {}
        if self.command == "POST":
            return self.put(name, body)
        if self.command == "DELETE":
            del store.objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, store.describe(name), {}
        headers = {"x-goog-generation": generation}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return 206, data[start:end], headers

    def put(self, name, data):
        self.server.objects[name] = data, next(self.server.generations)
        return 200, self.server.describe(name), {}
