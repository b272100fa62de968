"""Every case of every family runs the variant that it is there for."""

import platform

import pytest
from family_cases import cases_of

from graphpass.backends.cpu.families.table import FAMILIES

CASES = [pytest.param(c, id=f"{family}: {c.name}") for family in FAMILIES for c in cases_of(family)]


@pytest.mark.parametrize("case", CASES)
def test_case(build, case):
    kernels = build(case.model(), options=case.options)
    # Only x86-64 is slow on subnormals, and has them flushed.
    expected = case.variants if platform.machine() == "x86_64" else case.variants - {"conv/flushed"}
    kernels.agree(case.feed(), runs=expected)
