"""Packs the running copy of this package as a wheel, so that an output carries its own kernels."""

import base64
import hashlib
import io
import zipfile
from importlib import import_module, metadata
from pathlib import Path

from quantizer.core import VERSION, QuantizeError

_PACKAGES = ("model_registry", "quantizer", "schemes")
_FOR_SPEED = "zlib-ng"  # Left out, so that the wheel installs beside vLLM with no network.


def build_wheel() -> tuple[str, bytes]:
    """The same bytes wherever and whenever one version builds it."""
    try:
        installed = metadata.distribution("nibblewise")
    except metadata.PackageNotFoundError:
        raise QuantizeError("nibblewise is not installed, so it cannot pack its kernels; run `pip install .`") from None
    files: dict[str, bytes] = {}
    for package in _PACKAGES:
        root = Path(import_module(package).__path__[0])
        paths = (path for path in root.rglob("*") if path.suffix in (".py", ".toml", ".typed", ".txt", ".cu", ".cuh"))
        files |= {f"{package}/{path.relative_to(root).as_posix()}": path.read_bytes() for path in sorted(paths)}
    fields = [("Metadata-Version", "2.1"), ("Name", "nibblewise"), ("Version", VERSION)]
    for key in ("Summary", "Requires-Python", "Provides-Extra", "Requires-Dist"):
        fields += [(key, value) for value in installed.metadata.get_all(key) or () if not value.startswith(_FOR_SPEED)]
    info = f"nibblewise-{VERSION}.dist-info"
    files[f"{info}/METADATA"] = "".join(f"{key}: {value}\n" for key, value in fields).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: nibblewise\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = (installed.read_text("entry_points.txt") or "").encode()
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data)  # Stored, since compressors differ between machines.
    return f"nibblewise-{VERSION}-py3-none-any.whl", buffer.getvalue()


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
