"""Running an optimized model with its kernels."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from graphpass.backends.cpu.cache import find_library
from graphpass.errors import InputError, RunError
from graphpass.runtime.engine import InferenceSession, SessionOptions, user_session


def session(
    model: str | os.PathLike[str],
    *,
    library: str | os.PathLike[str] | None = None,
    options: SessionOptions | None = None,
) -> InferenceSession:
    """Open an onnxruntime session on the CPU, with the model's kernel library registered.

    A library is native code. The one beside the model loads unasked only if this user's graphpass
    built it. Name it as `library` to load it wherever it came from.
    """
    path = Path(model)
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
    try:
        return user_session(path, None if library is None else Path(library), options)
    except RunError as error:
        raise InputError(f"{path}: {error}") from error
