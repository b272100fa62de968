"""gcc is slower to parse immintrin.h than to compile most kernels, so the tests parse it once."""

import os
import shlex

from graphpass.backends.cpu import build, isa, toolchain

_HEADER = "#if defined(GP_ARCH) && defined(__AVX2__)\n#include <immintrin.h>\n#endif\n"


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
        compiler.make(image, [*build._FLAGS, *arch.flags, "-x", "c-header", header.name])
        image.replace(images / arch.name)
    header = header.replace(shared_folder / header.name)
    os.environ["CC"] = shlex.join([*compiler.command, "-include", str(header)])
