"""Telling a damaged library from a whole one, before any of its code is mapped.

Linux maps a file that was cut short, and kills the process that touches the missing part. The
loaders of Windows and macOS validate a library themselves, and their signatures forbid a trailer.
"""

from __future__ import annotations

import hashlib
import struct

_ELF = b"\x7fELF"
_SEAL = b"graphpass sha256"
_DIGEST_SIZE = 32
_SECTION_TABLE = struct.Struct("<40xQ10xHH")
"""The header of a 64-bit ELF file gives the table's offset, its entries' size, and their count."""


def sealed(library: bytes) -> bytes:
    """Append the hash of an ELF file, which loaders ignore."""
    if not library.startswith(_ELF):
        return library
    return library + _SEAL + hashlib.sha256(library).digest()


def is_damaged(library: bytes) -> bool:
    """`strip` drops the seal. The section table then still has to end within the file."""
    code, seal, digest = library.rpartition(_SEAL)
    if seal and len(digest) == _DIGEST_SIZE:
        return hashlib.sha256(code).digest() != digest
    if not library.startswith(_ELF):
        return False
    if len(library) < _SECTION_TABLE.size:
        return True
    offset, size, count = _SECTION_TABLE.unpack_from(library)
    return bool(len(library) < offset + size * count)
