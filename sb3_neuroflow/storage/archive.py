"""Format 2: a zip with one JSON document, ``data``, and the NumPy arrays that it refers to.

Every kind of file is such a zip, whatever its suffix: SB3's callbacks and the zoo fix the names.
"""

import json
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from sb3_neuroflow.storage.names import UntrustedError
from sb3_neuroflow.storage.values import Decoder, Encoder

FORMAT_VERSION = 2
# Format 1 kept its version in the same place, so an older release can tell that it must be upgraded.
DOCUMENT, VERSION_KEY = "data", "neuroflow_format_version"


class Entries(Mapping[str, Any]):
    """A file's named values. Each is decoded only when it is asked for, so one that is never used needs no trust."""

    def __init__(self, stored: Mapping[str, Any], decode: Callable[[Any], Any]) -> None:
        self._stored, self._decode = stored, decode

    def __getitem__(self, name: str) -> Any:
        try:
            return self._decode(self._stored[name])
        except UntrustedError as error:
            raise UntrustedError(f"{error.what} in its {name}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Any:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def write(file: IO[bytes], kind: str, entries: Mapping[str, object], notes: Mapping[str, str] | None = None) -> None:
    """:param notes: text files for people to read"""
    encode = Encoder()
    document = {VERSION_KEY: FORMAT_VERSION, "kind": kind, "entries": {name: encode(x) for name, x in entries.items()}}
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in {DOCUMENT: json.dumps(document, allow_nan=False), **(notes or {})}.items():
            archive.writestr(name, text)
        for index, array in enumerate(encode.arrays):
            with archive.open(f"arrays/{index}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is damaged, incomplete or another kind of file ({error}). Use another copy.") from error


def document_of(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Empty if there is none. SB3's own checkpoints have one too."""
    return json.loads(archive.read(DOCUMENT)) if DOCUMENT in archive.namelist() else {}


def check_version(version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade sb3_neuroflow."
        )


def read(archive: zipfile.ZipFile, kind: str, trusted: bool) -> Entries | None:
    """The entries of a file in the present format, or None for an older file or another program's."""
    document = document_of(archive)
    check_version(version := document.get(VERSION_KEY, 1))
    if version == 1:
        return None
    if document["kind"] != kind:
        raise ValueError(f"it holds a saved {document['kind']}. Load it as that.")

    def array(index: int) -> np.ndarray:
        with archive.open(f"arrays/{index}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    return Entries(document["entries"], Decoder(array, trusted))
