"""The one error that users see."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class QuantizeError(Exception):
    """The input or the environment is at fault. The message names the cause and the remedy."""


class BadWeights(QuantizeError):
    """The weights themselves cannot be quantized, so no later attempt can continue this run."""


@contextmanager
def user_errors() -> Iterator[None]:
    """Turns what the lower packages and the system raise into a QuantizeError."""
    from model_registry import RegistryError
    from schemes import SchemeError

    try:
        yield
    except (RegistryError, SchemeError) as error:
        raise QuantizeError(str(error)) from error
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "; free some space and run the same command to continue" if full else ""
        raise QuantizeError(f"{where}{error.strerror or error}{remedy}") from error
