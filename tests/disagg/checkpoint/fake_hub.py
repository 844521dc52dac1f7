"""As much of Hugging Face's HTTP API as its real client needs for a download, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {branch or commit: (commit, files)}
        self.gated = set()
        self.announced = None  # the commit that the API names, if not the one that the files are from
        self.downloads = []
        self.on_download = lambda name: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files, branch="main"):
        """`files` maps names to bytes. Returns the commit."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit

    def close(self):
        self.shutdown()
        self.server_close()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        repo, verb, revision, name = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path
        ).groups()
        if repo in hub.gated:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if repo not in hub.repos:  # a private one looks the same
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in hub.repos[repo]:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repos[repo][revision or "main"]
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if verb == "tree":
            listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files]
            return self._answer(200, {}, json.dumps(listing).encode())
        if verb != "resolve":
            info = {"id": repo, "sha": hub.announced or commit, "siblings": [{"rfilename": n} for n in files]}
            return self._answer(200, {}, json.dumps(info).encode())
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(name)
            hub.on_download(name)
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{ids[name]}"'}, files[name])

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
