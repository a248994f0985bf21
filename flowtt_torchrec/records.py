"""Small JSON files that carry a format version and are replaced atomically."""

import json
import os
from pathlib import Path
from typing import Any

from flowtt_torchrec.errors import InputError


def write_record(path: Path, version: int, fields: dict[str, Any]) -> None:
    """The caller sees to it that one process at a time writes `path`."""
    partial = path.with_name(f".{path.name}.flowtt-partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(encode_record(version, fields))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def read_record(path: Path, *versions: int) -> dict[str, Any]:
    return decode_record(path.read_bytes(), path, *versions)


def encode_record(version: int, fields: dict[str, Any]) -> str:
    return json.dumps({"format_version": version, **fields}, indent=2) + "\n"


def decode_record(content: bytes, path: Path | str, *versions: int) -> dict[str, Any]:
    """The fields of `content`, which was read from `path` and must have one of `versions`."""
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise InputError(f"{path}: damaged: {error}") from error
    found = fields.pop("format_version", None) if isinstance(fields, dict) else None
    if found is None:
        raise InputError(f"{path}: has no format version, so it was not written by flowtt")
    if found not in versions:
        raise InputError(f"{path}: has format version {found}, and this release reads up to version {max(versions)}")
    return fields
