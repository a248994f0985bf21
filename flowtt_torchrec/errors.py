"""Errors that the command line reports without a traceback."""

import os
import re


class InputError(ValueError):
    """A file, folder or option that the user gave cannot be used; the message names the cause."""


def looks_like_url(path: str | os.PathLike[str]) -> bool:
    """`pathlib` turns s3://bucket into s3:/bucket, which would quietly name a local folder."""
    return re.match(r"[a-z][a-z0-9+]+:/", os.fspath(path)) is not None
