"""Output files appear whole or not at all, and with no more readers than their sources."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from graphpass.errors import InputError
from graphpass.formats.readers import groups_to_enter, groups_to_pass, restrict

_PREFIX = ".graphpass-"
_EARLIER = "earlier-output"
_ABANDONED_AFTER_SECONDS = 24 * 3600


@contextmanager
def staging_folder(output: Path) -> Iterator[Path]:
    """Yield a private folder beside `output`, from which a rename is atomic."""
    try:
        _remove_abandoned(output.parent)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=_PREFIX) as folder:
            yield Path(folder)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from error


def publish(
    staged: Sequence[Path], folder: Path, sources: Sequence[Path], outdated: Sequence[Path] = ()
) -> None:
    """Move files into `folder`, and remove the outdated. The last file is the one that is opened.

    It is away while the others change, so that even a kill never pairs it with another run's.
    """
    _flush(staged)
    targets = [folder / path.name for path in staged]
    moves = list(zip(staged, targets, strict=True))
    for path, target in moves:
        # A new data file or library holds what was in the earlier model.
        replaced = [each for each in (target, targets[-1]) if each.exists()][:1]
        restrict(path, [*sources, *replaced], groups_to_enter(folder))
    if displaced := [path for path in (*targets[:-1], *outdated) if os.path.lexists(path)]:
        aside = Path(tempfile.mkdtemp(dir=staged[0].parent, prefix=_EARLIER))
        earlier = [*filter(os.path.lexists, targets[-1:]), *displaced]
        moves[:0] = [(path, aside / path.name) for path in earlier]
    _move_all(moves)


def publish_folder(
    staged: Path,
    output: Path,
    sources: Mapping[Path, Sequence[Path]],
    saved_in: Callable[[Path], Collection[Path]],
) -> None:
    """Put a folder from within a staging folder in the place of `output`.

    `sources` is by the paths within the folder. `saved_in` names what has to move over from the
    earlier folder, or raises to keep that in its place.
    """
    entries = [path for path in sorted(staged.rglob("*")) if not path.is_symlink()]
    _flush(filter(Path.is_file, entries))
    around = {staged.parent: groups_to_enter(output.parent)}
    for path in (staged, *entries):
        own = path.relative_to(staged)
        replaced = filter(Path.exists, [output / own])
        restrict(path, [*sources[own], *replaced], around[path.parent])
        around[path] = around[path.parent] | groups_to_pass(path)
    if not output.exists():
        _move_all([(staged, output)])
        return
    saved_in(output)
    with _uninterrupted():
        # Under this name, no later run removes what a kill leaves of the earlier folder.
        earlier = staged.replace(staged.with_name(_EARLIER))
        _swap(earlier, output)
        try:
            # Only now can nothing more be saved there.
            _move_all([(earlier / own, output / own) for own in saved_in(earlier)])
        except BaseException:
            _swap(earlier, output)
            raise


def make_folder(folder: Path, sources: Sequence[Path]) -> None:
    """Create a folder for outputs, unless it is there."""
    if folder.is_dir():
        return
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot create the folder {folder}: {error.strerror}") from error
    restrict(folder, sources, groups_to_enter(folder.parent))


def is_staging_folder(path: Path) -> bool:
    return path.match(f"{_PREFIX}{'?' * 8}")


def _flush(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _swap(hidden: Path, output: Path) -> None:
    if not _exchange(hidden, output):
        aside = hidden.with_suffix(".old")
        _move_all([(output, aside), (hidden, output), (aside, hidden)])


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, which only some of Linux's file systems can do."""
    here, exchange = -100, 2  # These are AT_FDCWD and RENAME_EXCHANGE.
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and not rename(here, bytes(first), here, bytes(second), exchange)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    with _uninterrupted():
        for done, (source, target) in enumerate(moves):
            try:
                source.replace(target)
            except OSError:
                for origin, moved in reversed(moves[:done]):
                    moved.replace(origin)
                raise


@contextmanager
def staged_file(path: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Yield a place to write one file, which is moved to `path` if the block succeeds."""
    with staging_folder(path) as folder:
        yield folder / path.name
        publish([folder / path.name], path.parent, sources)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and a termination wait until the block ends."""
    received: list[int] = []
    handlers = {}
    with suppress(ValueError):  # only the main thread has handlers, and only it is interrupted
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.signal(number, lambda caught, frame: received.append(caught))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)


def _remove_abandoned(parent: Path) -> None:
    """Remove what a killed run left, unless an earlier output is in it."""
    for folder in parent.glob(f"{_PREFIX}{'?' * 8}"):
        with suppress(OSError):
            is_old = time.time() - folder.lstat().st_mtime > _ABANDONED_AFTER_SECONDS
            if is_old and not any(folder.glob(f"{_EARLIER}*")):
                shutil.rmtree(folder)
