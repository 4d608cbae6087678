class SchemeError(ValueError):
    """A scheme is unknown or ill-formed."""
