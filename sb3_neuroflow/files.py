"""Saving without ever damaging the old file, and loading with errors that name the file."""

import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 1


@contextmanager
def atomic_writer(target: Any, suffix: str = "") -> Iterator[Any]:
    """A binary file that replaces ``target`` only once it is complete. A file object is passed through.

    As in SB3, ``suffix`` is added to a path that has none, and missing folders are made.
    """
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = pathlib.Path(target)
    path = (path.with_name(path.name + suffix) if not path.suffix else path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def reader(source: Any, suffix: str, what: str) -> Iterator[Any]:
    """The open file. Whatever goes wrong while reading it becomes a ValueError that names it."""
    is_path = isinstance(source, str | os.PathLike)
    if is_path:
        source = pathlib.Path(source)
        with_suffix = pathlib.Path(f"{source}.{suffix}")
        source = with_suffix if not source.is_file() and with_suffix.is_file() else source
    file = open_path(source, "r")
    try:
        yield file
    except Exception as error:
        name = getattr(file, "name", "the file object")
        raise ValueError(f"Cannot load {name} as {what}: {error}") from error
    finally:
        if is_path:
            file.close()


def check_version(version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads version {FORMAT_VERSION}. Upgrade sb3_neuroflow."
        )
