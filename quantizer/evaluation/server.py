"""Scores a running vLLM through its prompt log-probabilities."""

import json
import os
import urllib.error
import urllib.request
from typing import Any

import torch
from torch import Tensor

from quantizer.core import Perplexity, QuantizeError, progress_bar

from .scoring import scored_targets, summarise

_TIMEOUT = 600


class Server:
    def __init__(self, url: str) -> None:
        url = url.strip().rstrip("/").removesuffix("/v1")
        self._url = url if "://" in url else f"http://{url}"
        if not self._url.startswith(("http://", "https://")):
            raise QuantizeError(f"--server {url} is not an HTTP address")
        try:
            served = self._ask("models")["data"][0]
            self.name, self.root = served["id"], served.get("root") or served["id"]
        except (KeyError, IndexError, TypeError) as error:
            raise QuantizeError(f"{self._url} lists no model; is it a vLLM server?") from error

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        request = urllib.request.Request(f"{self._url}/v1/{route}", json.dumps(body).encode() if body else None)
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            detail = "set VLLM_API_KEY" if error.code == 401 else error.read(400).decode(errors="replace")
            raise QuantizeError(f"{self._url} answered HTTP {error.code}: {detail}") from error
        except (OSError, ValueError) as error:
            raise QuantizeError(
                f"no vLLM server answers at {self._url} ({error}); start it or mend --server"
            ) from error

    def score(self, chunks: Tensor, progress: bool) -> Perplexity:
        losses = []
        for chunk, targets in zip(
            progress_bar(chunks.tolist(), shown=progress), scored_targets(chunks).tolist(), strict=True
        ):
            body = {"model": self.name, "prompt": chunk, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
            answer = self._ask("completions", body)
            try:
                entries = answer["choices"][0]["prompt_logprobs"][-len(targets) :]
                losses += [-entry[str(token)]["logprob"] for entry, token in zip(entries, targets, strict=True)]
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise QuantizeError(f"{self._url} returns no prompt log-probabilities; is it a vLLM server?") from error
        return summarise(len(chunks), torch.tensor(losses, dtype=torch.float64))
