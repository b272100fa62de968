"""A CI runner takes some text in a log for a command, so no name may print as such text."""

from __future__ import annotations

import re

_SPELLED = re.compile(
    r"(?<=#)#(?=[A-Za-z]*\[)"  # These are `##[`, `##vso[` and `##teamcity[`, anywhere in a line.
    r"|^(?P<indent>(?:[^\S\n]|\x1b\[[\d;]*m)*):(?=:)",  # This is GitHub's `::command::`.
    re.MULTILINE,
)


def without_ci_commands(text: str, escape: str = "\\x{:02x}") -> str:
    """Spell one character of each command as its code, in the format of `escape`."""
    return _SPELLED.sub(lambda m: (m["indent"] or "") + escape.format(ord(m[0][-1])), text)
