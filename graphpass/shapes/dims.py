"""A dim is a polynomial over unknown sizes, each of which may be 0 or 1.

Two dims that compare equal are equal in every run. Two that do not may still be.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1

_MAX_DEPTH = 24
_MAX_TERMS = 16
_MAX_BROADCAST_MEMBERS = 128


@dataclass(frozen=True)
class Atom:
    """An atom is a non-negative unknown: a free symbol, or a function `kind` of other dims."""

    kind: str
    key: Hashable
    depth: int = field(compare=False)
    name: str | None = field(default=None, compare=False)
    is_positive: bool = field(default=False, compare=False)
    age: int = field(default_factory=itertools.count().__next__, compare=False)


Monomial: TypeAlias = frozenset[tuple[Atom, int]]
_ONE: Monomial = frozenset()


@dataclass(frozen=True)
class Symbolic:
    """A polynomial that is not a constant, as pairs of a monomial and its coefficient."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Dim) -> Dim:
        total = Counter(_terms(self))
        total.update(_terms(other))
        return _polynomial(total)

    def __mul__(self, other: Dim) -> Dim:
        total: Counter[Monomial] = Counter()
        for left, a in self.terms:
            for right, b in _terms(other).items():
                total[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += a * b
        return _polynomial(total)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    @property
    def atom(self) -> Atom | None:
        """Return the atom that this is, if it is no more than one."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms
            if coefficient == 1 and len(monomial) == 1:
                ((atom, power),) = monomial
                return atom if power == 1 else None
        return None


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str | None = None, is_positive: bool = False) -> Symbolic:
    """Return a size that is equal to no other. The name is only a label."""
    return _of(Atom("symbol", object(), 0, name, is_positive))


def symbols(rank: int) -> Shape:
    return tuple(symbol() for _ in range(rank))


def derived(kind: str, *arguments: Dim, unordered: bool = False) -> Symbolic:
    """Return a non-negative function of `arguments`, which equal calls share."""
    depth = 1 + max((atom.depth for dim in arguments for atom in atoms(dim)), default=0)
    if depth > _MAX_DEPTH:
        return symbol()
    key = frozenset(arguments) if unordered else arguments
    stays_positive = kind in ("broadcast", "max", "min") and all(map(is_positive, arguments))
    return _of(Atom(kind, key, depth, is_positive=stays_positive))


def atoms(dim: Dim) -> set[Atom]:
    return {atom for monomial in _terms(dim) for atom, _ in monomial}


def expanded(dim: Dim) -> list[tuple[int, list[Dim]]]:
    """Return each term's coefficient and factors, in an order that is the same in every run."""
    terms = [
        (coefficient, sorted(Counter(dict(monomial)).elements(), key=lambda atom: atom.age))
        for monomial, coefficient in _terms(dim).items()
    ]
    terms.sort(key=lambda term: [atom.age for atom in term[1]])
    return [(coefficient, [_of(atom) for atom in factors]) for coefficient, factors in terms]


def free_symbols(dim: Dim) -> set[Dim]:
    """Return the symbols that a dim is a function of."""
    found: set[Dim] = set()
    pending, seen = [*atoms(dim)], set[Atom]()
    while pending:
        if (atom := pending.pop()) in seen:
            continue
        seen.add(atom)
        if isinstance(atom.key, frozenset | tuple):
            pending.extend(inner for argument in atom.key for inner in atoms(argument))
        else:
            found.add(_of(atom))
    return found


def is_nonnegative(dim: Dim) -> bool:
    least = 0
    for monomial, coefficient in _terms(dim).items():
        if monomial and coefficient < 0:
            return False
        if all(atom.is_positive for atom, _ in monomial):
            least += coefficient
    return least >= 0


def is_positive(dim: Dim) -> bool:
    return is_nonnegative(dim - 1)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def static_size(shape: Shape | None) -> int | None:
    """Return the number of elements, if every dim is a number."""
    if shape is None:
        return None
    sizes = [dim for dim in shape if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(shape) else None


def spelled(shape: Shape | None) -> str:
    """Spell a shape for a message, with a ? for what is not known before the model runs."""
    sizes = (str(dim) if isinstance(dim, int) else "?" for dim in shape or ())
    return "?" if shape is None else f"[{', '.join(sizes)}]"


def constant_target(shape: Shape | None) -> list[int] | None:
    """Return the operand that makes a Reshape give this shape, whatever its source."""
    if shape is None or sum(not isinstance(dim, int) for dim in shape) > 1 or 0 in shape:
        return None
    return [dim if isinstance(dim, int) else -1 for dim in shape]


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return `q` such that `dividend == q * divisor`, where one is evident."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    if len(_terms(divisor)) != 1:
        return None
    ((factor, scale),) = _terms(divisor).items()
    quotient: dict[Monomial, int] = {}
    for monomial, coefficient in _terms(dividend).items():
        powers = Counter(dict(monomial))
        powers.subtract(dict(factor))
        if coefficient % scale or any(power < 0 for power in powers.values()):
            return None
        quotient[frozenset((+powers).items())] = coefficient // scale
    return _polynomial(quotient)


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Divide a dim that is not negative by a positive one."""
    if isinstance(dividend, int) and isinstance(divisor, int) and divisor > 0:
        return dividend // divisor
    exact = exact_quotient(dividend, divisor)
    return derived("floor_divide", dividend, divisor) if exact is None else exact


def minimum(a: Dim, b: Dim) -> Dim:
    """Return the smaller of two dims that are not negative."""
    if is_nonnegative(b - a):
        return a
    return b if is_nonnegative(a - b) else derived("min", a, b, unordered=True)


def maximum(a: Dim, b: Dim) -> Dim:
    """Return the larger of two dims, of which at least one is not negative."""
    if is_nonnegative(a - b):
        return a
    return b if is_nonnegative(b - a) else derived("max", a, b, unordered=True)


def broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    members = broadcast_members(a) | broadcast_members(b)
    if len(members) > _MAX_BROADCAST_MEMBERS:  # a chain of them would take quadratic time
        return symbol()
    members = {dim for dim in members if not _is_clamp_of(dim, members)}
    return members.pop() if len(members) == 1 else derived("broadcast", *members, unordered=True)


def broadcast_members(dim: Dim) -> set[Dim]:
    """Return the dims that were broadcast to give this one."""
    return _arguments(dim, "broadcast") or {dim}


def broadcast(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        pairs = zip(padded(result, rank), padded(shape, rank), strict=True)
        result = tuple(broadcast_dim(a, b) for a, b in pairs)
    return result


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _is_clamp_of(dim: Dim, others: set[Dim]) -> bool:
    """Tell whether `dim` is min(c, x) with c > 1, which equals x wherever it broadcasts with x."""
    arguments = _arguments(dim, "min")
    return any(isinstance(c, int) and c > 1 for c in arguments) and bool(arguments & others)


def _arguments(dim: Dim, kind: str) -> set[Dim]:
    atom = None if isinstance(dim, int) else dim.atom
    if atom is not None and atom.kind == kind and isinstance(atom.key, frozenset):
        return set(atom.key)
    return set()


def _of(atom: Atom) -> Symbolic:
    return Symbolic(frozenset({(frozenset({(atom, 1)}), 1)}))


def _terms(dim: Dim) -> dict[Monomial, int]:
    if isinstance(dim, int):
        return {_ONE: dim} if dim else {}
    return dict(dim.terms)


def _polynomial(terms: Mapping[Monomial, int]) -> Dim:
    nonzero = {monomial: c for monomial, c in terms.items() if c}
    if nonzero.keys() <= {_ONE}:
        return nonzero.get(_ONE, 0)
    return Symbolic(frozenset(nonzero.items()))


def is_unwieldy(dim: Dim) -> bool:
    """Tell whether further arithmetic on `dim` could take exponential time."""
    return not isinstance(dim, int) and len(dim.terms) > _MAX_TERMS
