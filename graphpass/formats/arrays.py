"""This module reads and writes numpy's .npy and .npz files. It never uses pickle."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphpass.errors import InputError, reading
from graphpass.graph.constants import Array

_WAY_OUT = "Save plain arrays with numpy.savez"


def read_arrays(path: Path, way_out: str = _WAY_OUT) -> dict[str, Array] | Array:
    try:
        with reading(path), path.open("rb") as file:
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return contents
            # What torch.save writes is a zip archive too, so numpy opens it.
            if any(name.endswith("data.pkl") for name in contents.files):
                raise InputError(
                    f"{path} was written by torch.save, and would have to be unpickled. {way_out}"
                )
            return {name: np.asarray(contents[name]) for name in contents.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "Object arrays" in str(error)
        cause = "holds Python objects" if is_pickle else "is damaged, or not an .npz or .npy file"
        raise InputError(f"{path} {cause}. {way_out}") from error


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Do what `numpy.savez` does, but for any names, and with the same bytes each time."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype(str) if array.dtype == object else array
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, plain, allow_pickle=False)


def stored_format(path: Path) -> object:
    """Return the format that the manifest of one of our .npz files names, and None for others."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("manifest.npy") as file:
            return json.loads(str(np.lib.format.read_array(file)))["format"]
    except (OSError, LookupError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None


def read_with_manifest(path: Path, version: int) -> tuple[Any, dict[str, Array]]:
    """Return the manifest and the arrays of a file that has a `stored_format`, up to a version."""
    arrays = read_arrays(path)
    assert isinstance(arrays, dict)
    manifest = json.loads(str(arrays["manifest"]))
    if manifest["version"] > version:
        raise InputError(f"{path} was saved by a newer graphpass. Upgrade to read it")
    return manifest, arrays


def write_with_manifest(path: Path, manifest: object, arrays: Mapping[str, Array]) -> None:
    write_arrays(path, {"manifest": np.array(json.dumps(manifest)), **arrays})
