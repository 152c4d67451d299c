"""Reading each kind of file, in whichever format version it is, as the entries that the present one holds."""

import zipfile
from collections.abc import Mapping
from typing import IO, Any

from sb3_neuroflow.storage import archive, pickled

CHECKPOINT, POLICY, BUFFER, ENSEMBLE = "checkpoint", "policy", "replay buffer", "ensemble"

_FROM_FORMAT_1 = {CHECKPOINT: pickled.checkpoint, POLICY: pickled.policy, ENSEMBLE: pickled.ensemble}


def read(file: IO[bytes], kind: str, trusted: bool) -> Mapping[str, Any]:
    """The file must stay open while the entries are used."""
    starts_as_zip = file.read(2) == b"PK"
    file.seek(0)
    if kind == BUFFER and not starts_as_zip:
        return pickled.buffer(file, trusted)
    zipped = archive.open_zip(file)
    entries = archive.read(zipped, kind, trusted)
    if entries is None and kind == BUFFER:
        raise ValueError("it is another kind of file. Pass what save_replay_buffer() wrote.")
    return _FROM_FORMAT_1[kind](zipped, trusted) if entries is None else entries


def kind_of(zipped: zipfile.ZipFile) -> str | None:
    """What one of our zips holds, or None for any other, such as another algorithm's checkpoint."""
    if pickled.is_ensemble(zipped):
        return ENSEMBLE
    document = archive.document_of(zipped)
    if archive.VERSION_KEY not in document:
        return None
    archive.check_version(document[archive.VERSION_KEY])
    return CHECKPOINT if document[archive.VERSION_KEY] == 1 else document["kind"]
