"""Saving without ever damaging the old file, and loading with errors that name the file."""

import io
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

Target = str | os.PathLike[str] | IO[bytes] | io.BufferedIOBase

_KEPT_OF_A_NAME = 40  # characters, so that the partial file's name is never too long


def _is_stream(path: pathlib.Path) -> bool:
    """A pipe or a device can be written to, but must not be replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def atomic_writer(target: Target, suffix: str = "") -> Iterator[IO[bytes]]:
    """A binary file that replaces ``target`` only once it is complete. A file object is passed through.

    As in SB3, ``suffix`` is added to a path that has none, and missing folders are made.
    """
    if not isinstance(target, str | os.PathLike):
        yield cast(IO[bytes], target)
        return
    path = pathlib.Path(target)
    if not path.suffix and not _is_stream(path):
        path = path.with_name(path.name + suffix)
    if _is_stream(path):
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}, which is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:_KEPT_OF_A_NAME]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    try:
        partial.replace(path)
    except OSError as error:  # as on Windows, while another program has the old file open
        raise type(error)(
            f"Cannot replace {path} ({error.strerror}). The new file is whole, and is kept as {partial}. "
            "Close whatever has the old one open, and rename it."
        ) from error


@contextmanager
def reader(source: Target, suffix: str, what: str) -> Iterator[IO[bytes]]:
    """The open file, at its start. Whatever goes wrong while reading it becomes a ValueError that names it."""
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            path, with_suffix = pathlib.Path(source), pathlib.Path(f"{os.fspath(source)}.{suffix}")
            source = stack.enter_context(
                (with_suffix if not path.is_file() and os.path.isfile(with_suffix) else path).open("rb")
            )
        file = cast(IO[bytes], source)
        try:
            if file.seekable():
                file.seek(0)
            yield file if file.seekable() else io.BytesIO(file.read())
        except Exception as error:
            raise ValueError(f"Cannot load {getattr(file, 'name', 'the file object')} as {what}: {error}") from error
