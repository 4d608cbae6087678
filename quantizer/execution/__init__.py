"""Units of work: read these rows, convert them, write at this offset. Each is independent and repeatable."""
