"""Calls to the Hub: retried where the client does not, and explained when they fail."""

import os
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from quantizer.core import QuantizeError, log

Result = TypeVar("Result")
ATTEMPTS = 4
LONGEST_WAIT = 310  # The Hub counts requests in windows of five minutes.
FIRST_WAIT = 1.0
TIMEOUT = 60

# hf_xet raises built-in exceptions, which hold the status, the address and the errno only as text.
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")
_XET_TOKEN_URL = re.compile(r"domain: (\S+/xet-(?:read|write)-token/\S+)")
_XET_ERRNO = re.compile(r"(?i)I/?O error: .*\(os error (\d+)\)")
_XET_FAULT = re.compile(r"(?i)CAS (client|service) error|reconstruction error|data processing error")
# By name, because the client's HTTP library differs between its versions. A proxy's error page is no JSON.
_CONNECTION_FAULTS = {"RequestError", "ConnectionError", "TimeoutError", "LocalEntryNotFoundError", "JSONDecodeError"}
_AGAIN = "run the same command again, and it continues"


class Unreachable(QuantizeError):
    """The Hub gave no answer."""


class OverQuota(QuantizeError):
    """The account has no room for an upload."""


class _Reply(NamedTuple):
    status: int
    reason: str = ""  # the server's own words
    wait: int | None = None  # seconds
    path: str | None = None  # None for Xet storage


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reply(error: BaseException) -> _Reply | None:
    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            response = cause.response
            limit, retry_after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
            waits = [int(retry_after)] if retry_after.isdecimal() else []
            # Every reply tells when the window ends, which matters only once it is used up.
            waits += [limit.reset_in_seconds + 1] if limit and not limit.remaining else []
            reason = "".join(filter(str.isprintable, " ".join((cause.server_message or "").split())))[:400]
            return _Reply(response.status_code, reason, max(waits, default=None), response.url.path)
        if status := _XET_STATUS.search(str(cause)):
            return _Reply(int(status[1]))
    return None


def ask(method: str, url: str, json: object = None) -> None:
    """For what the client has no public call for. Raises as its calls do."""
    hf_raise_for_status(get_session().request(method, url, json=json, headers=build_hf_headers(), timeout=TIMEOUT))


def _behind_xet(error: Exception) -> Exception:
    """The error with what hf_xet left out: an errno, or the Hub's reason and RateLimit header."""
    if code := _XET_ERRNO.search(str(error)):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    if (url := _XET_TOKEN_URL.search(str(error))) and url[1].startswith(f"{constants.ENDPOINT}/api/"):
        try:
            ask("GET", url[1])
        except Exception as fuller:
            return fuller
    return error


def _is_connection_fault(error: BaseException) -> bool:
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    cut_short = "Consistency check failed" in str(error)
    return cut_short or bool(kinds & _CONNECTION_FAULTS or _XET_FAULT.search(str(error)))


def hub_call(repo: str, call: Callable[[], Result], attempts: int = ATTEMPTS) -> Result:
    attempt = 0
    while True:
        try:
            return call()
        except Exception as raised:
            error = _behind_xet(raised)
        if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in _causes(error)):
            raise Unreachable(
                f"{repo} is needed from the Hub, but HF_HUB_OFFLINE is set; unset it or pass a local copy"
            ) from error
        reply = _reply(error)
        if reply is None and not _is_connection_fault(error):
            raise error
        wait = FIRST_WAIT * 2**attempt if reply is None or reply.wait is None else reply.wait
        attempt += 1
        transient = reply is None or reply.status in (408, 429) or reply.status >= 500
        if not transient or attempt == attempts or wait > LONGEST_WAIT:
            raise _explained(repo, error, reply) from error
        if reply and reply.wait:
            log.warning("the Hub asks for a pause (HTTP %d); trying again in %d seconds", reply.status, wait)
        time.sleep(wait)


def _explained(repo: str, error: Exception, reply: _Reply | None) -> QuantizeError:
    if reply is None:
        return Unreachable(
            f"the Hub cannot be reached for {repo} ({type(error).__name__}); check the connection, {_AGAIN}"
        )
    kinds = tuple(map(type, _causes(error)))
    status, said = reply.status, f"(HTTP {reply.status}{reply.reason and ': '}{reply.reason})"
    if errors.GatedRepoError in kinds:
        return QuantizeError(f"{repo} is gated; accept its terms on its Hub page, then run `hf auth login`")
    if errors.RevisionNotFoundError in kinds:
        return QuantizeError(f"{repo} has no such revision; check --revision")
    if status == 429:
        pause = f"wait {reply.wait} seconds" if reply.wait else "wait"
        return QuantizeError(
            f"the Hub is rate-limiting requests for {repo} {said}; {pause}, or `hf auth login` for higher limits, "
            + _AGAIN
        )
    if status == 408 or status >= 500:
        return QuantizeError(f"the Hub keeps failing for {repo} {said}; later, {_AGAIN}")
    if reply.path is None:
        return QuantizeError(
            f"the Hub's Xet storage refuses a transfer for {repo} {said}; set HF_HUB_DISABLE_XET=1 to use plain HTTP, "
            f"where the Hub gives its reasons, {_AGAIN}"
        )
    if status == 400 and (reply.path.endswith("/validate-yaml") or re.search("YAML|README", reply.reason)):
        return QuantizeError(
            f"the Hub rejects the model card for {repo} {said}; correct the metadata at the top of the output's "
            "README.md (if there is no output yet, quantize without --push), then run `quantize push`"
        )
    if re.search(r"(?i)storage|quota", reply.reason) and "/resolve/" not in reply.path:
        return OverQuota(
            f"the Hub's storage quota has no room for {repo} {said}; free some storage there or raise the quota, "
            + _AGAIN
        )
    if errors.RepositoryNotFoundError in kinds or status == 404:
        return QuantizeError(
            f"{repo} was not found, as a folder or on the Hub; check the name, or `hf auth login` if it is private"
        )
    if status in (401, 403):
        return QuantizeError(f"the Hub refuses access to {repo} {said}; check the name and your token's rights")
    return QuantizeError(f"the Hub rejects a request for {repo} {said}; correct that, then {_AGAIN}")
