"""Parsing immintrin.h takes longer than compiling most kernels, so the tests parse it once."""

import functools
import os
import shlex
import tempfile
import threading
from pathlib import Path

from graphpass.backends.cpu import build, isa, toolchain

_HEADER = "#if defined(GP_ARCH) && defined(__AVX2__)\n#include <immintrin.h>\n#endif\n"
_TERSE = "-ftrack-macro-expansion=0"  # It is quicker, and changes only how errors are worded.
_FOLDER = tempfile.TemporaryDirectory()
_ONE_AT_A_TIME = threading.Lock()


def use_precompiled_intrinsics(own_folder, shared_folder):
    """Workers share their builds only under one $CC, so each moves its files to the same place."""
    compiler = toolchain.find_compiler()
    macros = compiler.macros()
    if "__clang__" in macros or "__x86_64__" not in macros:
        return
    header = own_folder / "intrinsics.h"
    header.write_text(_HEADER)
    (images := shared_folder / f"{header.name}.gch").mkdir(exist_ok=True)
    for arch in isa.X64_DEFAULT:
        image = own_folder / arch.name
        compiler.make(image, [*build._FLAGS, *arch.flags, _TERSE, "-x", "c-header", header.name])
        image.replace(images / arch.name)
    header = header.replace(shared_folder / header.name)
    os.environ["CC"] = shlex.join([*compiler.command, _TERSE, "-include", str(header)])


class QuickZig(toolchain.Compiler):
    """zig takes up to ten times as long to optimize a library as to compile it."""

    @classmethod
    def for_platform(cls, system):
        return cls(**vars(toolchain.cross_compiler(system)))

    def make(self, output, arguments):
        if "-c" in arguments:
            flags = [*arguments[: arguments.index("-c")], "-O0", "-fno-sanitize=all"]
            if "-mavx2" in flags:
                with _ONE_AT_A_TIME:
                    flags += ["-include-pch", _intrinsics(self, *flags)]
            arguments = [*flags, "-c", arguments[-1]]
        super().make(output, arguments)


@functools.cache
def _intrinsics(zig, *flags):
    header = Path(tempfile.mkdtemp(dir=_FOLDER.name), "intrinsics.h")
    header.write_text(_HEADER)
    zig.make(image := header.with_suffix(".pch"), [*flags, "-x", "c-header", str(header)])
    return str(image)
