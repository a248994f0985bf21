"""Errors and warnings that the command line reports without a traceback."""

import os
import re
import warnings


class InputError(ValueError):
    """A file, folder or option that the user gave cannot be used; the message names the cause."""


def looks_like_url(path: str | os.PathLike[str]) -> bool:
    """`pathlib` turns s3://bucket into s3:/bucket, which would quietly name a local folder."""
    return re.match(r"[a-z][a-z0-9+]+:/", os.fspath(path)) is not None


def refuse_urls(flags: dict[str, object]) -> None:
    for name, value in flags.items():
        if isinstance(value, os.PathLike) and looks_like_url(value):
            raise InputError(f"--{name} takes a path on a mounted file system, not a URL")


class DoesNotFit(InputError):
    """The tables cannot be made as small as was asked, or need more memory than the job has."""

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(f"{summary}. {details}" if details else summary)
        self.summary = summary


class InputWarning(UserWarning):
    """A file was read, but perhaps not as the user meant; the message says how."""


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)
