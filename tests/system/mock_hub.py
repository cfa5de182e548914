"""A Hugging Face hub on loopback with one repository, which can be told to misbehave."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "owner/model"
PAGE_ENTRIES = 3


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        name = url.path.rsplit("/", 1)[1]
        if refusal := hub.trouble(url.path):
            self.reply(refusal[0], **refusal[1])
        elif self.server is hub.storage:
            self.send_file(hub, name)
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401)
        elif url.path == f"/api/models/{REPO}/revision/{name}":
            if unquote(name) in (hub.branch, hub.commit()):
                self.reply(200, json.dumps({"sha": hub.commit()}).encode())
            else:
                self.reply(404, X_Error_Code="RevisionNotFound")
        elif url.path == f"/api/models/{REPO}/tree/{hub.commit()}":
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            end = start + PAGE_ENTRIES
            link = {"Link": f'<{hub.url}{url.path}?cursor={end}>; rel="next"'} if end < len(hub.files) else {}
            self.reply(200, json.dumps([hub.entry(name) for name in list(hub.files)[start:end]]).encode(), **link)
        elif url.path == f"/{REPO}/resolve/{hub.commit()}/{name}":
            self.reply(302, Location=f"http://127.0.0.1:{hub.storage.server_port}/{name}")
        else:
            self.reply(404)

    def send_file(self, hub, name):
        start = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1])
        hub.downloads.append((name, start))
        hub.tokens_at_storage.add(self.headers["Authorization"])
        whole = hub.served_instead.get(name, hub.files[name])
        start = start if hub.ranges else 0
        span = {"Content_Range": f"bytes {start}-{len(whole) - 1}/{len(whole)}"} if start else {}
        stop = hub.break_at.pop(name, None)
        self.reply(206 if start else 200, whole[start:stop], Content_Length=len(whole) - start, **span)
        if stop:
            hub.may_break.wait()


class Hub:
    """Like the real one, it redirects downloads to a second server."""

    def __init__(self, files):
        self.files = dict(files)
        self.branch = "main"
        self.token = None
        self.trouble = lambda path: None  # or the status and headers with which to refuse that request
        self.ranges = self.digests = True
        self.served_instead = {}
        self.listed_sizes = {}
        self.break_at = {}  # name: the byte at which its next download stops
        self.may_break = threading.Event()  # while clear, such a download hangs instead
        self.may_break.set()
        self.downloads = []  # (name, first byte asked for)
        self.tokens_at_storage = set()
        self.front, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.url = f"http://127.0.0.1:{self.front.server_port}"
        for server in (self.front, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()

    def entry(self, name):
        data = self.files[name]
        entry = {"type": "file", "path": name, "size": self.listed_sizes.get(name, len(data))}
        if self.digests and name.endswith(".safetensors"):
            entry |= {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
        elif self.digests:
            entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        return entry

    def fill_hf_cache(self, cache):
        """Stores the files as huggingface_hub does, and returns the snapshot's folder."""
        root = cache / f"models--{REPO.replace('/', '--')}"
        for folder in (snapshot := root / "snapshots" / self.commit(), root / "blobs", root / "refs"):
            folder.mkdir(parents=True)
        (root / "refs" / self.branch).write_text(self.commit())
        for name, data in self.files.items():
            if "/" not in name:
                entry = self.entry(name)
                digest = entry.get("lfs", entry)["oid"]
                (root / "blobs" / digest).write_bytes(data)
                (snapshot / name).symlink_to(f"../../blobs/{digest}")
        return snapshot

    def env(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": "", "HF_HUB_CACHE": os.devnull, "no_proxy": "127.0.0.1"}

    def close(self):
        self.may_break.set()
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()
