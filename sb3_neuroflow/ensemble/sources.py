"""Finding members on disk, and the one file that holds a whole ensemble."""

import glob
import json
import os
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow import files
from sb3_neuroflow.algorithm.neuroflow import NeuroFlow
from sb3_neuroflow.algorithm.persistence import VERSION_KEY, saved_settings
from sb3_neuroflow.ensemble.members import ForeignMember, LiquidMember, Member, pickled_statistics

_MANIFEST = "ensemble.json"
_KINDS: dict[str, Any] = {kind.kind: kind for kind in (LiquidMember, ForeignMember)}


def zoo_settings_folder(checkpoint: Path) -> Path | None:
    """The folder with a zoo run's ``config.yml``, if the checkpoint lies in such a run."""
    configs = [
        config.parent for config in checkpoint.parent.glob("*/config.yml") if config.with_name("args.yml").is_file()
    ]
    return configs[0] if len(configs) == 1 else None


def read_zoo_yaml(path: Path) -> dict[str, Any]:
    """As the zoo reads it. It may hold Python objects, so it needs the same trust as the checkpoint beside it."""
    return yaml.load(path.read_bytes(), Loader=yaml.UnsafeLoader)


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


def find_checkpoints(sources: Any) -> list[Path]:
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


def read_statistics(source: Any) -> VecNormalize | None:
    """A ``VecNormalize``, given itself or the path of its pickle."""
    if source is None or isinstance(source, VecNormalize):
        return source
    with files.reader(source, "pkl", "VecNormalize statistics") as file:
        wrapper = pickle.load(file)
        if not isinstance(wrapper, VecNormalize):
            raise ValueError(f"it holds a {type(wrapper).__name__}.")
    return wrapper


def load_member(path: Path, statistics: Any) -> Member:
    with files.reader(path, "zip", "an ensemble member") as file:
        if VERSION_KEY not in saved_settings(file):
            settings = zoo_settings_folder(path)
            if statistics is None and settings and read_zoo_yaml(settings / "config.yml").get("normalize"):
                statistics = settings / "vecnormalize.pkl"
            return ForeignMember(str(path), file.read(), pickled_statistics(read_statistics(statistics)))
    return LiquidMember(str(path), NeuroFlow.load(path, device="cpu").policy)


def is_ensemble_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _MANIFEST in archive.namelist()


def write_ensemble(path: Any, members: Sequence[Member], options: dict[str, Any]) -> None:
    with files.atomic_writer(path, ".zip") as file, zipfile.ZipFile(file, "w") as archive:
        entries = []
        for i, member in enumerate(members):
            saved = {f"member_{i}/{j}": content for j, content in enumerate(member.to_bytes())}
            for name, content in saved.items():
                archive.writestr(name, content)
            entries.append(dict(name=member.name, kind=member.kind, files=list(saved)))
        archive.writestr(
            _MANIFEST, json.dumps(dict(format_version=files.FORMAT_VERSION, members=entries, options=options))
        )


def read_ensemble(source: Any) -> tuple[list[Member], dict[str, Any]]:
    with files.reader(source, "zip", "an ensemble") as file, zipfile.ZipFile(file) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        files.check_version(manifest["format_version"])
        members = [_KINDS[m["kind"]].from_bytes(m["name"], *map(archive.read, m["files"])) for m in manifest["members"]]
    return members, manifest["options"]
