"""Finding members on disk."""

import glob
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow.ensemble.members import ForeignMember, LiquidMember, Member
from sb3_neuroflow.persistence import policy_of_checkpoint
from sb3_neuroflow.storage import archive, files, formats, pickled, zoo_runs

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Statistics = VecNormalize | files.Target | None


def _checkpoints_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    final_models = "*/config.yml", "*/*/config.yml"  # one zoo run, or a folder of them
    for pattern in final_models:
        if configs := sorted(path.glob(pattern)):
            return [config.parent.parent / f"{config.parent.name}.zip" for config in configs]
    raise FileNotFoundError(
        f"{path} is not a zoo run or a folder of them. For the checkpoints in it, pass '{path}/*.zip'."
    )


def find_checkpoints(sources: Paths) -> list[Path]:
    """Expand paths, globs and zoo run folders, in order."""
    found = []
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = Path(source).expanduser()
        literal = [p for p in (Path(f"{path}.zip"), path) if p.exists() and not (p != path and path.is_file())]
        matches = literal[:1] or sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise FileNotFoundError(f"Ensemble member {source} does not exist, and matches no file as a glob.")
        found += [checkpoint for match in matches for checkpoint in _checkpoints_at(match)]
    return found


def read_statistics(source: Statistics, trusted: bool) -> VecNormalize | None:
    """A ``VecNormalize``, given itself or the path of its pickle."""
    if source is None or isinstance(source, VecNormalize):
        return source
    with files.reader(source, "pkl", "VecNormalize statistics") as file:
        return pickled.read_vec_normalize(file, trusted)


def load_member(path: Path, statistics: Statistics, trusted: bool) -> Member:
    with files.reader(path, "zip", "an ensemble member") as file:
        if formats.kind_of(zipped := archive.open_zip(file)) is None:
            folder = zoo_runs.settings_folder(path)
            if statistics is None and folder and zoo_runs.read_yaml(folder / "config.yml", trusted).get("normalize"):
                statistics = folder / "vecnormalize.pkl"
            return ForeignMember(
                str(path), pickled.foreign_member(zipped, trusted), read_statistics(statistics, trusted)
            )
        return LiquidMember(str(path), policy_of_checkpoint(formats.read(file, formats.CHECKPOINT, trusted)))


def is_ensemble_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with files.reader(path, "zip", "an ensemble or a checkpoint") as file:
        return formats.kind_of(archive.open_zip(file)) == formats.ENSEMBLE
