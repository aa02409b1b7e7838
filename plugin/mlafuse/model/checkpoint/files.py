"""Find and parse a checkpoint's config files. Nothing else in a checkpoint is opened."""

import json
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlafuse.errors import InputError
from mlafuse.model.fields import Field

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MAX_BYTES = 16 << 20
MAX_DEPTH = 100


@dataclass(frozen=True)
class Files:
    """A checkpoint's configs, and the folder or hub id that a host would be given."""

    model: str | None  # None for a config under another name, which no host would read
    config: Field
    modelopt: Field | None = None


def read_files(model: str) -> Files:
    """Read the configs of a folder, a config file or a hub id."""
    if not model:
        raise InputError("MODEL is empty; give a folder, a config.json or a hub id")
    served: str | None = model
    if os.path.isdir(model):
        config = Path(model, CONFIG)
    elif os.path.lexists(model):
        config = Path(model)
        served = str(config.parent) if config.name == CONFIG else None
    elif _is_hub_id(model):
        config = _download(model)
    else:
        raise InputError(f"{model}: no such file or folder")
    beside = config.with_name(MODELOPT_CONFIG)
    return Files(served, _parse(config), _parse(beside) if os.path.lexists(beside) else None)


def _is_hub_id(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not model.endswith(".json")


def _download(model: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        config = Path(huggingface_hub.hf_hub_download(model, CONFIG))
        beside: dict[str, Any] = {"filename": MODELOPT_CONFIG, "revision": config.parent.name}
        try:
            huggingface_hub.hf_hub_download(model, **beside)
        except LocalEntryNotFoundError:
            # The hub did not answer. That is no proof of an unquantised checkpoint, unless the
            # cache remembers that the file is absent, or config.json takes precedence over it.
            known_absent = huggingface_hub.try_to_load_from_cache(model, **beside)
            if not (known_absent or _parse(config)["quantization_config"]):
                raise
        except EntryNotFoundError:
            pass
    except Exception as error:  # The client lets its HTTP library's own errors through.
        cause = " ".join(str(error).split())
        raise InputError(
            f"{model}: no such file or folder, and its configs cannot be had from the hub: {cause}"
        ) from error
    return config


def _parse(path: Path) -> Field:
    too_deep = InputError(f"{path}: nested more than {MAX_DEPTH} levels deep")
    try:
        # Opening a pipe could wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path}: not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB")
    try:
        root = Field(str(path), "", json.loads(data))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if _too_deep(root.value):
        raise too_deep
    if not isinstance(root.value, dict):
        raise root.expected("an object")
    return root


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for group in groups for each in group if isinstance(each, (dict, list))]
    return bool(level)
