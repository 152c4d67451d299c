"""The settings that the zoo leaves beside a checkpoint. The zoo reads them with a loader that can run any code."""

from pathlib import Path
from typing import Any

import yaml

from sb3_neuroflow.storage import files
from sb3_neuroflow.storage.names import UntrustedError

_PYTHON = "tag:yaml.org,2002:python/"


class _Loader(yaml.SafeLoader):
    """Knows the two Python types that the zoo writes by itself."""


def _refuse(loader: _Loader, tag: str, node: yaml.Node) -> None:
    raise UntrustedError(f"the Python object {tag}")


def _items(loader: yaml.constructor.BaseConstructor, node: Any) -> list[Any]:
    return loader.construct_sequence(node, deep=True)


_Loader.add_multi_constructor(_PYTHON, _refuse)
_Loader.add_constructor(f"{_PYTHON}tuple", lambda loader, node: tuple(_items(loader, node)))
_Loader.add_constructor(
    f"{_PYTHON}object/apply:collections.OrderedDict", lambda loader, node: dict(*_items(loader, node))
)


def settings_folder(checkpoint: Path) -> Path | None:
    """The folder with a zoo run's ``config.yml``, if the checkpoint lies in such a run."""
    configs = [
        config.parent for config in checkpoint.parent.glob("*/config.yml") if config.with_name("args.yml").is_file()
    ]
    return configs[0] if len(configs) == 1 else None


def read_yaml(path: Path, trusted: bool) -> dict[str, Any]:
    with files.reader(path, "yml", "a zoo run's settings") as file:
        return yaml.load(file, Loader=yaml.UnsafeLoader if trusted else _Loader)
