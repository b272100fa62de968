"""What an optimized folder takes over from its source: files, links and the names of data files."""

from __future__ import annotations

import itertools
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from graphpass.driver.folders import entries_under, is_model
from graphpass.driver.neighbours import data_files_of
from graphpass.errors import InputError
from graphpass.formats.load import load_model
from graphpass.formats.record import FOLDER, Fingerprints, fingerprint, link_fingerprint
from graphpass.formats.relocate import DataFiles, DataLayout, layout_of
from graphpass.formats.save import data_path
from graphpass.libraries.manifest import is_kernel_library
from graphpass.libraries.platforms import LIBRARY_SUFFIXES, folder_stem, library_paths

_LIBRARIES = library_paths(folder_stem(Path()))


class FolderCopy:
    """The plan of an optimized folder. Its paths are relative to the folder."""

    def __init__(self, source: Path, keeps_data_files: bool) -> None:
        self._source, self._root = source, source.resolve()
        self._keeps_data_files, self._data_files = keeps_data_files, DataFiles()
        self.models: dict[Path, DataLayout] = {}
        self._folders: list[Path] = []
        self._files: list[Path] = []
        self._links: dict[Path, Path] = {}
        for path in entries_under(source):
            self._add(path, path.relative_to(source))
        self._add_models()
        if not self.models:
            raise InputError(f"{source} has no model in it: no file there ends in .onnx")

        # The models, their data files and the library are written anew.
        self._data = {self._real(path) for model in self.models for path in self._data_of(model)}
        rewritten = {*map(self._real, self.models), *self._data}
        self._files = [own for own in self._files if own not in rewritten]
        for own in self._files:
            for path in set(map(self._real, self._data_beside(own))) & self._data:
                raise InputError(
                    f"{source / own} needs {source / path}, which is written anew. "
                    "End its name in .onnx, or move it away"
                )
        new_data = (data_path(model) for model, layout in self.models.items() if not layout.sizes)
        self._new = {*new_data, *_LIBRARIES}
        for path in self._new.intersection(
            [*self._files, *self._links, *self._folders, *rewritten]
        ):
            raise InputError(f"{source / path} has a name that the optimized folder needs")

    def refuse_overlap(self, output: Path) -> None:
        place = output.resolve()
        if place.is_relative_to(self._root) or self._root.is_relative_to(place):
            relation = "is inside" if place.is_relative_to(self._root) else "holds"
            relation = "is" if place == self._root else relation
            raise InputError(
                f"the output {output} {relation} {self._source}. Choose another folder"
            )

    def planned(self) -> Fingerprints:
        """Return what the new folder may hold, as far as that is known before any work."""
        return {
            **dict.fromkeys([*map(self._real, self.models), *self._data, *self._new], "new"),
            **dict.fromkeys(self._folders, FOLDER),
            **{own: fingerprint((self._source / own).resolve()) for own in self._files},
            **{own: link_fingerprint(to) for own, to in self._links.items()},
        }

    def sources(self, inputs: Sequence[Path]) -> dict[Path, list[Path]]:
        """Return the files and folders that each new one is made from."""
        made_from = {own: [self._source / own] for own in (Path(), *self._folders, *self._files)}
        for model in self.models:
            parts = [model, *self._data_of(model)]
            files = [*(self._source / part for part in parts), *inputs]
            for own in {*map(self._real, parts), *self._new & {data_path(model)}, *_LIBRARIES}:
                made_from.setdefault(own, []).extend(files)
        return made_from

    def make_layout(self, target: Path) -> None:
        for own in (Path(), *self._folders):
            (target / own).mkdir()
        for own in self._data if self._keeps_data_files else ():
            (target / own).touch()  # A loader may ask for it, even if no weight is left in it.
        for own, to in self._links.items():
            (target / own).symlink_to(to, (self._source / own).is_dir())

    def put_model(self, model: Path, file: Path, data: Path | None, target: Path) -> Path | None:
        """Move a finished model into the folder, and return its first data file."""
        layout, first = self.models[model], None
        if data is not None and layout.sizes:
            self._data_files.relocate(file, data, target / model.parent, layout)
            first = self._data_of(model)[0]
        elif data is not None:
            data.rename(target / (first := data_path(model)))
            self._link_new_data(model, target)
        file.rename(target / self._real(model))
        return first

    def copy_files(self, target: Path) -> None:
        for own in self._files:
            (target / own).touch((self._source / own).stat().st_mode & 0o777 | stat.S_IWUSR)
            shutil.copyfile(self._source / own, target / own)
        for own in [own for own in self._links if not (target / own).exists()]:
            (target / own).unlink()  # It led to a library or a data file that is not needed now.

    def _add(self, path: Path, own: Path) -> None:
        real = Path(os.path.realpath(path))
        if path.is_symlink() and not real.exists():
            raise InputError(f"{path} is a link that leads nowhere")
        is_library = path.suffix in LIBRARY_SUFFIXES and is_kernel_library(path)
        if is_library and (own in _LIBRARIES or not path.is_symlink()):
            return
        if path.is_symlink() and real.is_relative_to(self._root):
            to = path.readlink()
            self._links[own] = to if _stays_inside(own, to) else self._straight(own)
        elif path.is_symlink() and not _is_blob_of(self._root, real):
            raise InputError(
                f"{path} is a link out of {self._source}, to {real}. Copy that file in its place"
            )
        elif path.is_dir():
            self._folders.append(own)
        elif not path.is_file():
            raise InputError(f"{path} is neither a file nor a folder")
        elif not is_library:
            self._files.append(own)

    def _add_models(self) -> None:
        """A link to a model finds the data files beside itself, so it may be another model."""
        weights: dict[Path, list[Path]] = {}
        for own in [own for own in (*self._files, *self._links) if is_model(self._source / own)]:
            path, real = self._source / own, self._real(own)
            if real in weights:
                if list(map(self._real, self._data_beside(own))) in ([], weights[real]):
                    continue
                del self._links[own]
            self.models[own] = layout_of(load_model(path), path.parent)
            weights[self._real(own)] = list(map(self._real, self._data_of(own)))
        for own, to in self._links.items():
            if is_model(self._source / own) and self._real(own.parent / to) != self._real(own):
                self._links[own] = self._straight(own)  # It led by way of such another model.

    def _straight(self, link: Path) -> Path:
        return Path(os.path.relpath((self._source / link).resolve(), self._root / link.parent))

    def _link_new_data(self, model: Path, target: Path) -> None:
        """Each link to a model needs its new data file beside it too."""
        data, real = data_path(model), self._real(model)
        for own in (real, *(own for own in self._links if self._real(own) == real)):
            if own.parent != model.parent:
                link = own.with_name(data.name)
                if link in (*self._files, *self._new, *self._data):
                    raise InputError(
                        f"{self._source / link} is a name that the link {own} needs for its data. "
                        "Rename one of them"
                    )
                if self._links.get(link) != (to := Path(os.path.relpath(data, own.parent))):
                    (target / link).symlink_to(to)
                    self._links[link] = to

    def _data_of(self, model: Path) -> list[Path]:
        return [model.parent / name for name in self.models[model].sizes]

    def _data_beside(self, own: Path) -> list[Path]:
        return [file.relative_to(self._source) for file in data_files_of(self._source / own)]

    def _real(self, own: Path) -> Path:
        """Return where a path leads by the links that are kept."""
        path = (self._source / own).parent.resolve() / own.name
        is_kept = path.relative_to(self._root) in self._links
        return (path.resolve() if is_kept else path).relative_to(self._root)


def _stays_inside(link: Path, to: Path) -> bool:
    """Say whether a link leads to the same place in any copy of the folder."""
    down = list(itertools.dropwhile("..".__eq__, to.parts))
    return not to.anchor and ".." not in down and len(to.parts) - len(down) < len(link.parts)


def _is_blob_of(folder: Path, file: Path) -> bool:
    """In Hugging Face's cache, each file of a snapshot is a link into the folder `blobs`."""
    caches = (above.parent for above in folder.parents if above.name == "snapshots")
    return file.is_file() and any(file.parent == cache / "blobs" for cache in caches)
