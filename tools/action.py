"""The logic of action.yml. It runs `graphpass check`, and writes the job's summary and output."""

from __future__ import annotations

import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from graphpass.reports.markdown import code

_BAD_INPUT = 2


def append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")


def split(args: str) -> list[str]:
    """Split as a shell does, except that on Windows a backslash is part of a path."""
    words = shlex.shlex(args, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if os.environ.get("RUNNER_OS") == "Windows":
        words.escape = ""
    return list(words)


def check(folder: Path) -> tuple[int, str, str]:
    """Return the exit status, the verdict and the summary."""
    models = filter(None, (os.environ.get(f"GRAPHPASS_{n}") for n in ("REFERENCE", "CANDIDATE")))
    markdown, report = folder / "summary.md", folder / "report.json"
    try:
        flags = split(os.environ.get("GRAPHPASS_ARGS", ""))
    except ValueError as error:
        return failure(_BAD_INPUT, f"cannot read args: {error}")
    if any(flag.startswith(("--json", "--markdown")) for flag in flags):
        return failure(_BAD_INPUT, "the action uses --json and --markdown itself. --junit is free")
    flags += ["--markdown", str(markdown), "--json", str(report)]
    # With -P, a package in the workspace cannot hide an installed one, nor from the worker.
    command = [sys.executable, "-P", "-m", "graphpass", "check", *flags, "--", *models]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    print(done.stderr, end="")
    if not markdown.exists():
        return failure(done.returncode or _BAD_INPUT, done.stderr.strip().rpartition("\n")[2])
    verdict = json.loads(report.read_bytes())["verdict"]
    return done.returncode, verdict, markdown.read_text("utf-8")


def failure(status: int, message: str) -> tuple[int, str, str]:
    return status, "error", f"## graphpass check: error\n\n{code(message)}"


def main() -> int:
    # A name from a model must not be taken for a command to the runner.
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        status, verdict, summary = check(Path(folder))
    print(f"::{token}::")
    append("GITHUB_STEP_SUMMARY", summary)
    append("GITHUB_OUTPUT", f"verdict={verdict}")
    return status


if __name__ == "__main__":
    sys.exit(main())
