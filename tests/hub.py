"""A Hub on loopback, with the calls that a push and a download make. A commit is applied whole, as on the real one."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

TOKEN = "hf_for_tests"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs = {}, {}
        self.hangs_up_on = None  # a part of the path

    def environment(self, token=TOKEN):
        timeouts = {"HF_HUB_ETAG_TIMEOUT": "30", "HF_HUB_DOWNLOAD_TIMEOUT": "30"}
        return timeouts | {"HF_ENDPOINT": self.url, "HF_TOKEN": token, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body=None, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        found = re.match(r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/[^/]+/?(.*))?", path)
        if not found or (repo := self.server.repos.get(found[2])) is None:
            return self.reply(status=404, X_Error_Code="RepoNotFound")
        sha = f"{repo.commits:040}"
        if found[1] and not found[4]:
            if found[3] == "tree":
                return self.reply([{"type": "file", "path": name, "size": 0, "oid": sha} for name in repo.files])
            siblings = [{"rfilename": name} for name in repo.files]
            return self.reply({"id": found[2], "sha": sha, "private": repo.private, "siblings": siblings})
        if (content := repo.files.get(found[4])) is None:
            return self.reply(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        return self.reply(content, ETag=hashlib.sha256(content).hexdigest(), X_Repo_Commit=sha)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply()

    def do_POST(self):
        hub = self.server
        if hub.hangs_up_on and hub.hangs_up_on in self.path:
            return self.connection.close()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if "/commit/" in self.path:
            return self.commit("/".join(self.path.split("/")[3:5]), map(json.loads, body.splitlines()))
        request = json.loads(body)
        if self.path == "/api/repos/create":
            name = f"{request['organization']}/{request['name']}"
            private = bool(request.get("private")) or request.get("visibility") == "private"
            hub.repos.setdefault(name, SimpleNamespace(files={}, commits=0, private=private))
            return self.reply({"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            modes = {
                file["path"]: "lfs" if file["path"].endswith("tensors") else "regular" for file in request["files"]
            }
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            return self.reply({"files": files})
        uploads = [blob | {"actions": {"upload": {"href": f"{hub.url}/{blob['oid']}"}}} for blob in request["objects"]]
        return self.reply({"transfer": "basic", "objects": uploads})

    def commit(self, name, lines):
        repo = self.server.repos[name]
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del repo.files[value["path"]]
            elif kind != "header":
                is_large = kind == "lfsFile"
                content = self.server.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
                repo.files[value["path"]] = content
        repo.commits += 1
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repo.commits}", "commitOid": f"{repo.commits:040}"})
