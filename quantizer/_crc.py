"""CRC-32, several times faster where zlib-ng is installed. A server's environment need not have it."""

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
