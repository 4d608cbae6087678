class SchemeError(ValueError):
    """A scheme is unknown or ill-formed."""


class BadTensor(SchemeError):
    """A checkpoint's tensor does not fit its module. The message continues from the tensor's name."""


class WrongResult(SchemeError):
    """An encoder or a kernel disagrees with the reference on this machine."""
