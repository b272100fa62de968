"""Every case of every family runs the variant that it is there for."""

import platform

import pytest
from family_cases import cases_of

from graphpass.backends.cpu.families.table import FAMILIES

QUANTIZED = {"blockwise", "intconv", "intmatmul"}
CASES = [
    pytest.param(
        case, id=f"{family}: {case.name}", marks=[pytest.mark.any_width] * (family in QUANTIZED)
    )
    for family in FAMILIES
    for case in cases_of(family)
]


@pytest.mark.every_arch
@pytest.mark.parametrize("case", CASES)
def test_case(build, case):
    kernels = build(case.model(), options=case.options)
    # Only x86-64 is slow on subnormals, and has them flushed.
    expected = case.variants if platform.machine() == "x86_64" else case.variants - {"conv/flushed"}
    kernels.agree(case.feed(), runs=expected)
