"""Running optimized models with their kernels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphpass.driver.folders import models_at
from graphpass.errors import InputError, RunError
from graphpass.libraries.lookup import (
    domains_in_file,
    examine_library,
    find_library,
    no_kernels_note,
)
from graphpass.runtime.engine import (
    InferenceSession,
    SessionOptions,
    names_cuda,
    register_libraries,
    user_session,
)


def session(
    model: str | os.PathLike[str],
    *,
    library: str | os.PathLike[str] | None = None,
    options: SessionOptions | None = None,
    providers: Sequence[str | tuple[str, dict[str, Any]]] = (),
    trust_library: bool = False,
    require_kernels: bool | None = None,
) -> InferenceSession:
    """Open an onnxruntime session, with the model's kernel library registered.

    `providers` is what onnxruntime takes under that name. The default is the CPU.

    A library is native code. The model's own loads unasked only if this user's graphpass built it.
    `trust_library` loads it wherever it came from, and so does naming it as `library`.

    Where the kernels would not run, this warns and says why. With `require_kernels=True` it raises
    `InputError` instead, and with `False` it is silent.
    """
    path = Path(model)
    for file in filter(None, (path, library)):
        if not Path(file).is_file():
            raise InputError(f"{file}: there is no such file")
    options = options or SessionOptions()
    provider = "cuda" if names_cuda(providers) else "cpu"
    _register([path], options, library, provider, trust_library, require_kernels)
    try:
        return user_session(path, options, providers)
    except RunError as error:
        raise InputError(f"{path}: {error}") from error


def session_options(
    path: str | os.PathLike[str],
    *,
    options: SessionOptions | None = None,
    trust_library: bool = False,
    require_kernels: bool | None = None,
) -> SessionOptions:
    """Return options with the kernels of a model, or of all the models under a folder.

    They serve any number of sessions on the CPU. Given `options`, it adds to those.
    `session` explains the other keywords.
    """
    if not Path(path).exists():
        raise InputError(f"{path}: there is no such file or folder")
    options = options or SessionOptions()
    _register(models_at(Path(path)), options, None, "cpu", trust_library, require_kernels)
    return options


def _register(
    models: Sequence[Path],
    options: SessionOptions,
    named: str | os.PathLike[str] | None,
    provider: str,
    trust_any: bool,
    is_required: bool | None,
) -> None:
    groups = {model: domains_in_file(model) for model in models}
    if is_required and not any(groups.values()):
        raise InputError(no_kernels_note(models[0]))
    problems = []
    for model, own in groups.items():
        if named is None:
            found = find_library(model, own, trust_any)
        else:
            found = examine_library(Path(named), own, trust_any=True)
        if found.is_untrusted:
            problems.append(f"{found.problem}. trust_library=True loads it")
        elif (problem := found.problem_on(provider)) is not None:
            problems.append(problem)
        elif found.loadable is not None:
            register_libraries([found.loadable], options)
    for problem in dict.fromkeys(problems):
        if is_required:
            raise InputError(f"the kernels would not run: {problem}")
        if is_required is None:
            warnings.warn(f"the model runs without its kernels: {problem}", stacklevel=3)
