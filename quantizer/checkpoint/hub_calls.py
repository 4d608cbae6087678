"""Calls to the Hub: retried where the client does not, and explained when they fail."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub import errors

from quantizer.core import QuantizeError

Result = TypeVar("Result")
ATTEMPTS = 4
LONGEST_WAIT = 60
FIRST_WAIT = 1.0


class Unreachable(QuantizeError):
    """The Hub gave no answer."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> tuple[int | None, str]:
    """The status and Retry-After behind an error."""
    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            return cause.response.status_code, cause.response.headers.get("Retry-After", "")
    return None, ""


def _is_connection_fault(error: BaseException) -> bool:
    # By name, because the client's HTTP library differs between its versions.
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    cut_short = "Consistency check failed" in str(error)
    return cut_short or bool(kinds & {"TransportError", "ConnectionError", "LocalEntryNotFoundError"})


def hub_call(repo: str, call: Callable[[], Result], attempts: int = ATTEMPTS) -> Result:
    attempt = 0
    while True:
        try:
            return call()
        except Exception as error:
            status, retry_after = _response(error)
            if status is None and not _is_connection_fault(error):
                raise
            offline = any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in _causes(error))
            wait = float(retry_after) if retry_after.isdigit() else FIRST_WAIT * 2**attempt
            attempt += 1
            transient = status is None or status == 429 or status >= 500
            if offline or not transient or attempt == attempts or wait > LONGEST_WAIT:
                raise _explained(repo, error, status, offline) from error
            time.sleep(wait)


def _explained(repo: str, error: Exception, status: int | None, offline: bool) -> QuantizeError:
    again = "run the same command again, and it continues"
    kinds = tuple(map(type, _causes(error)))
    if offline:
        return Unreachable(f"{repo} is needed from the Hub, but HF_HUB_OFFLINE is set; unset it or pass a local copy")
    if status is None:
        return Unreachable(
            f"the Hub cannot be reached for {repo} ({type(error).__name__}); check the connection, {again}"
        )
    if errors.GatedRepoError in kinds:
        return QuantizeError(f"{repo} is gated; accept its terms on its Hub page, then run `hf auth login`")
    if errors.RevisionNotFoundError in kinds:
        return QuantizeError(f"{repo} has no such revision; check --revision")
    if status == 429:
        return QuantizeError(
            f"the Hub is rate-limiting requests for {repo}; wait, or `hf auth login` for higher limits, {again}"
        )
    if status >= 500:
        return QuantizeError(f"the Hub keeps failing for {repo} (HTTP {status}); later, {again}")
    if errors.RepositoryNotFoundError in kinds or status == 404:
        return QuantizeError(
            f"{repo} was not found, as a folder or on the Hub; check the name, or `hf auth login` if it is private"
        )
    return QuantizeError(f"the Hub refuses access to {repo} (HTTP {status}); check the name and your token's rights")
