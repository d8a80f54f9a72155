"""A local stand-in for the Hub's HTTP API, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import HfFileSystem, constants, hf_api


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((self.command, path))
        found = re.fullmatch(r"/(?:api/)?(?:datasets/|models/)?([^/]+/[^/]+)(?:/(\w[\w-]*)/[^/]+/?(.*))?", path)
        files = self.server.repositories.get(found[1]) if found else None
        if files is None:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if found[2] in ("tree", "paths-info"):
            entries = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]
            return self.reply([entry for entry in entries if entry["path"].startswith(found[3])])
        if found[2] != "resolve":
            return self.reply({"id": found[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if found[3] not in files:
            return self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = files[found[3]]
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X_Repo_Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(body[int(span[1]) : int(span[2]) + 1], 206, **headers)
        return self.reply(body, **headers)

    do_HEAD = do_GET


@contextmanager
def stand_in_hub(monkeypatch, cache):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.requests = {}, []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
