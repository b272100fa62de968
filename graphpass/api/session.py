"""Running an optimized model with its kernels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphpass.backends.cpu.cache import find_library, library_path
from graphpass.backends.cuda.build import has_kernels_for
from graphpass.driver.libraries import cpu_only_note
from graphpass.errors import InputError, RunError
from graphpass.runtime.engine import InferenceSession, SessionOptions, names_cuda, user_session


def session(
    model: str | os.PathLike[str],
    *,
    library: str | os.PathLike[str] | None = None,
    options: SessionOptions | None = None,
    providers: Sequence[str | tuple[str, dict[str, Any]]] = (),
) -> InferenceSession:
    """Open an onnxruntime session, with the model's kernel library registered.

    `providers` is what onnxruntime takes under that name. The default is the CPU.

    A library is native code. The one beside the model loads unasked only if this user's graphpass
    built it. Name it as `library` to load it wherever it came from.
    """
    path, named = Path(model), library
    for file in filter(None, (path, library)):
        if not Path(file).is_file():
            raise InputError(f"{file}: there is no such file")
    if library is None:
        library, foreign = find_library(path, trust_any=False)
        if foreign is not None:
            warnings.warn(
                f"{foreign} was not built by this user's graphpass, so the model runs without "
                f"its kernels. To load it, pass library={str(foreign)!r}",
                stacklevel=2,
            )
    chosen = None if library is None else Path(library)
    if chosen is not None and names_cuda(providers) and not has_kernels_for(chosen, "cuda"):
        warnings.warn(cpu_only_note(Path(named or library_path(path))), stacklevel=2)
        chosen = None
    try:
        return user_session(path, chosen, options, providers)
    except RunError as error:
        raise InputError(f"{path}: {error}") from error
