"""A Hub on the loopback interface, for the real client. It can answer with errors and cut connections."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

WRITER, READER = "hf_writer_secret", "hf_reader_secret"
CUT = "cut"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@dataclass
class Repository:
    files: dict[str, bytes] = field(default_factory=dict)
    private: bool = False
    gated: bool = False
    history: list[set[str]] = field(default_factory=list)  # the files after each commit

    @property
    def commit(self):
        return sha256(repr(sorted((name, sha256(data)) for name, data in self.files.items())).encode())[:40]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs = {}, {}
        self.faults = {}  # a pattern for "METHOD path" -> what the next matching requests get
        self.requests = []
        self.on_request = lambda line: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose, once they have a header."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == CUT else body)

    def answer(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        whole = " whole" if self.command == "GET" and "Range" not in self.headers else ""
        hub.requests.append(line := f"{self.command} {path}{whole}")
        hub.on_request(line)
        self.fault = next((queue.pop(0) for key, queue in hub.faults.items() if queue and re.search(key, line)), None)
        if self.fault == CUT and self.command == "PUT":
            return None
        if isinstance(self.fault, int):
            return self.reply(self.fault, {"error": "injected"}, **({"Retry_After": 0} if self.fault == 429 else {}))
        writes = self.command == "POST" and "validate" not in path
        if writes and self.headers.get("Authorization") != f"Bearer {WRITER}":
            return self.reply(403, {"error": "this token cannot write"})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if path.startswith("/upload/"):
            hub.blobs[sha256(self.body)] = self.body
            return self.reply(200)
        name, action, rest = re.fullmatch(
            r"/(?:api/models/|datasets/)?([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/?(.*))?", path
        ).groups()
        if name not in hub.repositories:
            return self.reply(404, X_Error_Code="RepoNotFound")
        self.repository, self.name = hub.repositories[name], name
        if action in ("revision", "resolve") and rest.partition("/")[0] not in ("main", self.repository.commit):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        return getattr(self, action or "revision")(rest)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        existed = name in self.server.repositories
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository({".gitattributes": b""}, private))
        self.reply(409 if existed else 200, {"url": f"{self.server.url}/{name}"})

    def revision(self, _):
        siblings = [{"rfilename": name} for name in self.repository.files]
        self.reply(
            200,
            {"id": self.name, "sha": self.repository.commit, "private": self.repository.private, "siblings": siblings},
        )

    def tree(self, _):
        self.reply(
            200,
            [
                {"type": "file", "path": n, "size": len(d), "oid": sha256(d)[:40]}
                for n, d in self.repository.files.items()
            ],
        )

    def resolve(self, rest):
        if self.repository.gated:
            return self.reply(403, X_Error_Code="GatedRepo")
        if (data := self.repository.files.get(rest.partition("/")[2])) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.repository.commit)
        headers = {"ETag": f'"{sha256(data)}"', "X_Repo_Commit": self.repository.commit}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            return self.reply(206, data[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(data)}", **headers)
        return self.reply(200, data, **headers)

    def preupload(self, _):
        files = [
            {
                "path": f["path"],
                "shouldIgnore": False,
                "uploadMode": "lfs" if f["path"].endswith((".safetensors", ".whl")) else "regular",
            }
            for f in json.loads(self.body)["files"]
        ]
        self.reply(200, {"files": files})

    def info(self, _):
        """The LFS batch call: what the server already has needs no upload."""
        objects = json.loads(self.body)["objects"]
        for one in (one for one in objects if one["oid"] not in self.server.blobs):
            one["actions"] = {"upload": {"href": f"{self.server.url}/upload/{one['oid']}"}}
        self.reply(200, {"transfer": "basic", "objects": objects})

    def commit(self, _):
        files = self.repository.files
        for key, value in ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())):
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else self.server.blobs[value["oid"]]
                )
        self.repository.history.append(set(files))
        commit = self.repository.commit
        self.reply(200, {"commitOid": commit, "commitUrl": f"{self.server.url}/{self.name}/commit/{commit}"})
