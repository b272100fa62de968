"""Symbolic dims are equal only where they are equal in every run."""

from graphpass.shapes import dims

a, b = dims.symbol("n"), dims.symbol("n")


def test_a_name_proves_nothing():
    assert a != b


def test_polynomials_have_one_form():
    assert (a + b) * (a - b) == a * a - b * b
    assert 2 * (a + 1) - a - a == 2
    assert dims.product([a, 0, b]) == 0


def test_a_size_may_be_zero():
    assert dims.is_nonnegative(a * b) and not dims.is_positive(a * b)
    assert dims.is_positive(a + 1)
    assert not dims.is_nonnegative(a - 1)


def test_division_is_exact_or_stays_a_function():
    assert dims.exact_quotient(6 * a * b + 3 * a, 3 * a) == 2 * b + 1
    assert dims.exact_quotient(a + 1, 2) is None
    assert dims.exact_quotient(a, 0) is None
    assert dims.floor_divide(a, 2) == dims.floor_divide(a, 2) != dims.floor_divide(b, 2)
    assert dims.floor_divide(a, 2) * 2 != a


def test_extrema_are_decided_only_by_proof():
    assert (dims.minimum(a, a + 1), dims.maximum(a, a + b)) == (a, a + b)
    assert dims.minimum(a, b) == dims.minimum(b, a)
    assert dims.minimum(a, 1) not in (a, 1)


def test_either_side_of_a_broadcast_may_be_one():
    both = dims.broadcast_dim(a, b)
    assert both not in (a, b)
    assert dims.broadcast_dim(b, both) == both == dims.broadcast_dim(b, a)
    assert dims.broadcast([(a, 1, b), (3, 4)]) == (a, 3, 4)


def test_a_reshape_target_has_one_unknown_and_no_zero():
    assert dims.constant_target((2, a, 3)) == [2, -1, 3]
    assert dims.constant_target((a, b)) is None
    assert dims.constant_target((a, 0)) is None
