"""A local stand-in for the Hub's HTTP API, for the real client to talk to."""

import base64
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
            siblings, private = [{"rfilename": name} for name in files], found[1] in self.server.private
            return self.reply({"id": found[1], "sha": commit, "siblings": siblings, "private": private})
        if self.server.gated:
            return self.reply({"error": "Access is restricted"}, 401, X_Error_Code="GatedRepo")
        if found[3] not in files:
            return self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = files[found[3]]
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X_Repo_Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(body[int(span[1]) : int(span[2]) + 1], 206, **headers)
        return self.reply(body, **headers)

    do_HEAD = do_GET

    def do_POST(self):
        path, server = urlparse(self.path).path, self.server
        body, address = self.rfile.read(int(self.headers["Content-Length"])), f"http://127.0.0.1:{server.server_port}"
        server.requests.append((self.command, path))
        if server.refuses and server.refuses in path:
            return self.reply({"error": "Refused"}, 403)
        if self.command == "PUT":
            server.large_files[hashlib.sha256(body).hexdigest()] = body
            return self.reply({})
        if found := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            for entry in (json.loads(line)["value"] for line in body.splitlines()[1:]):
                content = server.large_files[entry["oid"]] if "oid" in entry else base64.b64decode(entry["content"])
                server.repositories[found[1]][entry["path"]] = content
            return self.reply({"commitUrl": f"{address}/{found[1]}/commit/{'1' * 40}", "commitOid": "1" * 40})
        asked = json.loads(body)
        if path == "/api/repos/create":
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            if name in server.repositories:
                return self.reply({"error": "Already created", "url": f"{address}/{name}"}, 409)
            server.repositories[name] = {".gitattributes": b""}
            if asked.get("private") or asked.get("visibility") == "private":
                server.private.add(name)
            return self.reply({"url": f"{address}/{name}"})
        if path.endswith("/preupload/main"):
            modes = {file["path"]: "lfs" if "safetensors" in file["path"] else "regular" for file in asked["files"]}
            files = [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
            return self.reply({"files": files})
        if path.endswith("/info/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{address}/upload"}}}
            return self.reply({"transfer": "basic", "objects": [each | actions for each in asked["objects"]]})
        return self.reply({}, 200 if path == "/api/validate-yaml" else 404)

    do_PUT = do_POST


@contextmanager
def stand_in_hub(monkeypatch, cache):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.requests, server.gated = {}, [], False
    server.private, server.large_files, server.refuses = set(), {}, None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It would keep the address of an earlier test's Hub.
    HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
