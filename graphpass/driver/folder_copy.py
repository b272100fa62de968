"""What an optimized folder takes over from its source, and what it may replace."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from graphpass.backends.cpu.build import is_kernel_library
from graphpass.backends.cpu.platforms import LIBRARY_SUFFIXES, folder_stem, library_paths
from graphpass.driver.folders import entries_under, is_model
from graphpass.errors import InputError
from graphpass.formats.load import load_model
from graphpass.formats.save import data_path
from graphpass.formats.weights import data_files


class FolderCopy:
    """Its paths are relative to the folder."""

    def __init__(self, source: Path) -> None:
        self._source, self._root = source, source.resolve()
        self.models: list[Path] = []
        self._folders: list[Path] = []
        self._files: list[Path] = []
        self._links: dict[Path, Path] = {}
        for path in entries_under(source):
            self._add(path, path.relative_to(source))
        if not self.models:
            raise InputError(f"{source} has no model in it: no file there ends in .onnx")

        # The models get new data files and a new library.
        weights = {
            f.resolve() for model in self.models for f in data_files(load_model(source / model))
        }
        self._files = [path for path in self._files if not self._is_outdated(path, weights)]
        self._links = {p: to for p, to in self._links.items() if not self._is_outdated(p, weights)}
        self._new = {*map(data_path, self.models), *library_paths(folder_stem(Path()))}
        for path in self._new.intersection([*self._files, *self._links, *self._folders]):
            raise InputError(f"{source / path} has a name that the optimized folder needs")

    def refuse_to_replace(self, output: Path) -> None:
        """Raise unless all that is in `output` is about to be written anew."""
        place = output.resolve()
        if place.is_relative_to(self._root) or self._root.is_relative_to(place):
            relation = "is inside" if place.is_relative_to(self._root) else "holds"
            relation = "is" if place == self._root else relation
            raise InputError(
                f"the output {output} {relation} {self._source}. Choose another folder"
            )
        if not os.path.lexists(output):
            return
        if not output.is_dir():
            raise InputError(f"cannot write the folder {output}: it is a file")
        written = {*self.models, *self._folders, *self._files, *self._links}
        for path in entries_under(output):
            own = path.relative_to(output)
            is_new = own in self._new and (path.suffix == ".data" or is_kernel_library(path))
            if own not in written and not is_new:
                raise InputError(
                    f"{path} is not from {self._source}, and would be lost when {output} is "
                    "replaced. Move it away, or choose another folder"
                )

    def make_folders(self, target: Path) -> None:
        for path in (Path(), *self._folders):
            (target / path).mkdir()

    def copy_files(self, target: Path) -> None:
        for path in self._files:
            shutil.copyfile(self._source / path, target / path)
            (target / path).chmod((self._source / path).stat().st_mode | stat.S_IWUSR)
        for path, to in self._links.items():
            (target / path).symlink_to(os.path.relpath(target / to, (target / path).parent))

    def _add(self, path: Path, own: Path) -> None:
        real = Path(os.path.realpath(path))
        if path.is_symlink() and not real.exists():
            raise InputError(f"{path} is a link that leads nowhere")
        if path.is_symlink() and real.is_relative_to(self._root):
            self._links[own] = real.relative_to(self._root)
        elif path.is_symlink() and not _is_blob_of(self._root, real):
            raise InputError(
                f"{path} is a link out of {self._source}, to {real}. Copy that file in its place"
            )
        elif path.is_dir():
            self._folders.append(own)
        elif not path.is_file():
            raise InputError(f"{path} is neither a file nor a folder")
        else:
            (self.models if is_model(path) else self._files).append(own)

    def _is_outdated(self, own: Path, weights: Iterable[Path]) -> bool:
        path = self._source / own
        is_library = path.suffix in LIBRARY_SUFFIXES and is_kernel_library(path)
        return is_library or path.resolve() in weights


def _is_blob_of(folder: Path, file: Path) -> bool:
    """In Hugging Face's cache, each file of a snapshot is a link into the folder `blobs`."""
    caches = (above.parent for above in folder.parents if above.name == "snapshots")
    return file.is_file() and any(file.parent == cache / "blobs" for cache in caches)
