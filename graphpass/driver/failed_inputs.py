"""A failed check saves the inputs that it generated, so that it can be repeated on those."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np

from graphpass.driver.job import Job
from graphpass.formats.arrays import write_arrays
from graphpass.verify.feeds import Origin
from graphpass.verify.reference import Reference
from graphpass.verify.report import Run


def save_failed_inputs(job: Job, reference: Reference, failure: Run) -> Path | None:
    """The file is temporary and private, as its values are chosen by the model's constants."""
    case = next(case for case in reference.expected if case.label == failure.inputs)
    if reference.live is None or case.origin == Origin.GIVEN or not case.feed:
        return None
    if not all(isinstance(a, np.ndarray) and a.dtype.kind != "V" for a in case.feed.values()):
        job.notes.append("the generated inputs were not saved, as an .npz file cannot hold them")
        return None
    try:
        with tempfile.NamedTemporaryFile(
            prefix="graphpass-inputs-", suffix=".npz", delete=False
        ) as file:
            path = Path(file.name)
        write_arrays(path, case.feed)
    except OSError as error:  # The verdict matters more.
        job.notes.append(f"the generated inputs could not be saved: {error.strerror}")
        return None
    return path
