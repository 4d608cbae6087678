"""A model on the Hub, pinned to one commit."""

import re
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from huggingface_hub import HfApi, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, validate_repo_id

from quantizer.core import QuantizeError

from .hub_calls import TIMEOUT, Unreachable, hub_call
from .store import Folder, Store, read_range

_URL = re.compile(
    r"(?:https?://[^/]+|(?:www\.)?huggingface\.co|hf\.co)/([^/?#]+/[^/?#]+)(?:/(?:tree|blob|resolve|commit)/([^/?#]+))?.*"
)


def parse_reference(text: str) -> tuple[str, str | None] | None:
    """The repository and revision in `ORG/NAME` or a pasted address."""
    url = _URL.fullmatch(text.strip())
    repo = url[1].removesuffix(".git") if url else text.strip().removeprefix("hf://").rstrip("/")
    try:
        validate_repo_id(repo)
    except HFValidationError:
        return None
    return (repo, unquote(url[2]) if url and url[2] else None) if "/" in repo else None


def open_repository(repo: str, revision: str | None) -> Store:
    cached = try_to_load_from_cache(repo, "config.json", revision=revision)
    try:
        info = hub_call(repo, lambda: HfApi().model_info(repo, revision=revision, timeout=TIMEOUT))
    except Unreachable:
        if not isinstance(cached, str) or not any(Path(cached).parent.glob("*.safetensors")):
            raise
        return Folder(Path(cached).parent)
    return HubStore(repo, info.sha or revision or "main", [file.rfilename for file in info.siblings or ()])


class HubStore:
    def __init__(self, repo: str, commit: str, files: list[str]) -> None:
        self._repo = repo
        self.name = repo.rpartition("/")[2]
        self.repo: str | None = repo
        self.revision: str | None = commit
        self.files = sorted(files)
        for file in files:
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or "\\" in file:
                raise QuantizeError(f"{repo} lists the file {file!r}, which lies outside the model's folder")

    def cached(self, file: str) -> Path | None:
        found = try_to_load_from_cache(self._repo, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def read(self, file: str, offset: int, count: int) -> tuple[bytes, int]:
        if path := self.cached(file):
            return read_range(path, offset, count)
        return hub_call(self._repo, lambda: self._read_remote(file, offset, count))

    def _read_remote(self, file: str, offset: int, count: int) -> tuple[bytes, int]:
        url = hf_hub_url(self._repo, file, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file.
            skip = 0 if response.status_code == 206 else offset
            size = response.headers.get("Content-Range", "").rpartition("/")[2] or response.headers["Content-Length"]
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + count:
                    break
        return bytes(data[skip : skip + count]), int(size)

    def path(self, file: str) -> Path:
        return self.cached(file) or self.download(file, None)

    def download(self, file: str, folder: Path | None) -> Path:
        """Into `folder`, or else into the Hub cache."""
        fetch = partial(hf_hub_download, self._repo, file, revision=self.revision, local_dir=folder)
        return Path(str(hub_call(self._repo, fetch)))

    def stamp(self) -> str:
        return f"{self._repo}@{self.revision}"
