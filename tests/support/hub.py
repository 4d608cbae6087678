"""A Hub on the loopback interface, with Xet and LFS, for the real client. It can fail and cut connections."""

import base64
import hashlib
import json
import re
import struct
import threading
import time
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import yaml

WRITER, READER = "hf_writer_secret", "hf_reader_secret"
CUT = "cut"
FULL = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"
LARGE = (".safetensors", ".whl")
CHUNK = 1 << 16


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def xet_hash(raw):
    """Xet prints a hash as four little-endian words."""
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", raw))


def pack_xorb(data):
    """A xorb is a run of chunks, each after 8 bytes: a version, its stored size, its compression and its size."""
    chunks = [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]
    return b"".join(struct.pack("<II", len(chunk) << 8, len(chunk) << 8) + chunk for chunk in chunks)


def unpack_xorb(xorb):
    chunks, at = [], 0
    while at < len(xorb):
        assert xorb[at + 4] == 0, "the tests turn compression off"
        end = at + 8 + int.from_bytes(xorb[at + 1 : at + 4], "little")
        chunks.append(xorb[at + 8 : end])
        at = end
    return chunks


def files_in_shard(shard, xorbs):
    """A Xet shard has records of 48 bytes: for each file a header, its ranges of chunks, and hashes to check."""
    records = struct.iter_unpack("<32s4I", shard[48 : len(shard) // 48 * 48])
    for name, flags, count, _, _ in records:
        if name == b"\xff" * 32:
            return
        ranges = [next(records) for _ in range(count)]
        for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):
            next(records)
        yield b"".join(b"".join(xorbs[xet_hash(xorb)][first:end]) for xorb, _, _, first, end in ranges)


def card_errors(card):
    fields = yaml.safe_load(card.split("---\n")[1])
    rules = {"base_model": r"[\w.-]+/[\w.-]+", "license": "mit|apache-2.0|other"}
    wrong = [key for key, rule in rules.items() if key in fields and not re.fullmatch(rule, fields[key])]
    return [{"message": f'"{key}" with value "{fields[key]}" is not valid'} for key in wrong]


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
        self.repositories, self.blobs, self.xorbs = {}, {}, {}
        self.quota = float("inf")  # bytes
        # A pattern for "METHOD path" -> what the next matching requests get: CUT, a status, or (status, body, headers).
        self.faults = {}
        self.requests = []
        self.on_request = lambda line: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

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
        if self.fault == CUT and path.startswith(("/upload/", "/v1/xorbs/")):
            return None
        if isinstance(self.fault, tuple):
            return self.reply(*self.fault[:2], **self.fault[2])
        if isinstance(self.fault, int):
            return self.reply(self.fault, {"error": "injected"}, **({"Retry_After": 0} if self.fault == 429 else {}))
        if re.match(r"/v\d/", path):
            return self.xet_storage(*path.split("/")[1:])
        writes = (self.command == "POST" and "validate" not in path) or "write-token" in path
        if writes and self.headers.get("Authorization") != f"Bearer {WRITER}":
            return self.reply(403, {"error": "this token cannot write"})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            errors = card_errors(json.loads(self.body)["content"])
            return self.reply(400 if errors else 200, {"errors": errors})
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

    def xet(self, _):
        """A token, with this server as the only address of the storage."""
        url, expiry = self.server.url, int(time.time()) + 3600
        body = {"casUrl": url, "accessToken": "xet", "exp": expiry}
        self.reply(200, body, X_Xet_Cas_Url=url, X_Xet_Access_Token="xet", X_Xet_Token_Expiration=expiry)

    def xet_storage(self, version, kind, *rest):
        """The first version of the protocol, to which the client falls back. A file is served as one xorb."""
        hub = self.server
        if version != "v1" or kind not in ("xorbs", "shards", "reconstructions", "data"):
            return self.reply(404)
        if kind == "xorbs":
            hub.xorbs[rest[-1]] = unpack_xorb(self.body)
            return self.reply(200, {"was_inserted": True})
        if kind == "shards":
            hub.blobs |= {sha256(data): data for data in files_in_shard(self.body, hub.xorbs)}
            return self.reply(200, {"result": 1})
        name = rest[0]
        xorb, size = pack_xorb(hub.blobs[name]), len(hub.blobs[name])
        if kind == "data":
            return self.reply(206, xorb)
        chunks = {"start": 0, "end": -(-size // CHUNK)}
        where = {"range": chunks, "url": f"{hub.url}/v1/data/{name}", "url_range": {"start": 0, "end": len(xorb) - 1}}
        terms = [{"hash": name, "unpacked_length": size, "range": chunks}]
        return self.reply(200, {"offset_into_first_range": 0, "terms": terms, "fetch_info": {name: [where]}})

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
        if rest.endswith(LARGE):
            self.server.blobs[sha256(data)] = data
            route = f"{self.server.url}/api/models/{self.name}/xet-read-token/main"
            headers |= {"X_Xet_Hash": sha256(data), "X_Xet_Refresh_Route": route}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            return self.reply(206, data[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(data)}", **headers)
        return self.reply(200, data, **headers)

    def preupload(self, _):
        stored = self.repository.files.get(".gitignore", b"").decode()
        ignored = json.loads(self.body).get("gitIgnore", stored).split()
        files = [
            {
                "path": f["path"],
                "shouldIgnore": any(fnmatch(f["path"], glob) for glob in ignored),
                "uploadMode": "lfs" if f["path"].endswith(LARGE) else "regular",
            }
            for f in json.loads(self.body)["files"]
        ]
        self.reply(200, {"files": files})

    def info(self, _):
        """The LFS batch call: what the server already has needs no upload."""
        objects = json.loads(self.body)["objects"]
        sizes = {one["oid"]: one["size"] for one in objects} | {oid: len(d) for oid, d in self.server.blobs.items()}
        if sum(sizes.values()) > self.server.quota:
            return self.reply(403, {"message": FULL}, X_Error_Message=FULL)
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
