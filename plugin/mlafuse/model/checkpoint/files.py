"""Find and parse a checkpoint's config files. Nothing else in a checkpoint is opened."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from mlafuse.errors import InputError
from mlafuse.model.checkpoint import mistral
from mlafuse.model.fields import Field

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MISTRAL_CONFIG = "params.json"
MAX_BYTES = 16 << 20
MAX_DEPTH = 100


@dataclass(frozen=True)
class Files:
    """A checkpoint's configs, and the folder or hub id that a host would be given."""

    model: str | None  # None for a config under another name, which no host would read
    config: Field
    modelopt: Field | None = None


@dataclass(frozen=True)
class Source:
    """Where a launch finds its configs, and what it changes in them."""

    model: str  # a folder, a config file or a hub id
    revision: str | None = None
    format: str = "auto"  # or "hf" or "mistral"
    overrides: Mapping[str, Any] = field(default_factory=dict)


def read_files(source: Source) -> Files:
    """Read the configs. Mistral's own comes first for its models, as it does in the hosts."""
    if not source.model:
        raise InputError("MODEL is empty; give a folder, a config.json or a hub id")
    path, served = Path(os.path.expanduser(source.model)), os.path.expanduser(source.model)
    name = MISTRAL_CONFIG if source.format == "mistral" else CONFIG
    find: Callable[[str], Path | None]
    if os.path.isdir(path):
        find = partial(_in_folder, path)
    elif os.path.lexists(path):
        find, name, served = partial(_in_folder, path.parent), path.name, str(path.parent)
    elif _is_hub_id(source.model):
        find = partial(_on_hub, source)
    else:
        raise InputError(f"{source.model}: no such file or folder")
    file = find(name)
    config = _parse(file) if file else None
    by_mistral = not config or config["model_type"].word("").startswith("mistral")
    if by_mistral and (name, source.format) == (CONFIG, "auto"):
        with contextlib.suppress(InputError) if config else contextlib.nullcontext():
            file = find(MISTRAL_CONFIG) or file
    if not file:
        raise InputError(f"{path / name}: No such file")
    if not config or file.name == MISTRAL_CONFIG:
        config = mistral.as_config(_parse(file))
    config = replace(config, value=_overridden(config.value, source.overrides))
    # A hub that does not answer is no proof of an unquantised checkpoint.
    described = config["quantization_config"] or file.name == MISTRAL_CONFIG
    beside = None
    with contextlib.suppress(InputError) if described else contextlib.nullcontext():
        beside = find(MODELOPT_CONFIG)
    readable = file.name in (CONFIG, MISTRAL_CONFIG)
    return Files(served if readable else None, config, _parse(beside) if beside else None)


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's config is updated field by field, and anything else is replaced."""
    text, more = config.get("text_config"), overrides.get("text_config")
    if isinstance(text, dict) and isinstance(more, dict):
        return {**config, **overrides, "text_config": text | more}
    return {**config, **overrides}


def _is_hub_id(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not model.endswith(".json")


def _in_folder(folder: Path, name: str) -> Path | None:
    return folder / name if os.path.lexists(folder / name) else None


def _on_hub(source: Source, name: str) -> Path | None:
    """The file, or None if the hub or its cache knows that there is none."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    wanted: dict[str, Any] = {"filename": name, "revision": source.revision}
    try:
        return Path(huggingface_hub.hf_hub_download(source.model, **wanted))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        if isinstance(error, LocalEntryNotFoundError):
            if huggingface_hub.try_to_load_from_cache(source.model, **wanted):
                return None
        elif isinstance(error, EntryNotFoundError):
            return None
        raise InputError(
            f"{source.model}: no such file or folder, and its configs cannot be had from the hub: "
            + " ".join(str(error).split())
        ) from error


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
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for group in groups for item in group if isinstance(item, (dict, list))]
    return bool(level)
