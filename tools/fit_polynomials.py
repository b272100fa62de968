"""Print the polynomial coefficients in graphpass/backends/cpu/csrc/simd/transcendental.h."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Function = Callable[[NDArray[np.float64]], NDArray[np.float64]]
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def fit(name: str, f: Function, weight: Function, low: float, high: float, degree: int) -> None:
    """Minimize the largest weighted error by Lawson's reweighted least squares.

    Coefficients are rounded to float32 from the lowest up, and the rest are fitted again.
    """
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)
    basis = np.vander(x, degree + 1, increasing=True) * weight(x)[:, None]
    residual = f(x) * weight(x)
    coefficients = []
    for power in range(degree + 1):
        emphasis = np.ones_like(x)
        for _ in range(100):
            root = np.sqrt(emphasis)
            solution = np.linalg.lstsq(basis[:, power:] * root[:, None], residual * root)[0]
            emphasis *= np.abs(basis[:, power:] @ solution - residual) + 1e-30
            emphasis /= emphasis.sum()
        coefficients.append(np.float32(solution[0]))
        residual = residual - basis[:, power] * float(coefficients[-1])
    listing = ", ".join(f"{c!s}f" for c in reversed(coefficients))
    print(f"{name}, error {np.abs(residual).max():.1e}, highest power first:\n    {listing}")


def main() -> None:
    sqrt = np.sqrt
    fit("expm1", lambda r: (np.expm1(r) - r) / r**2, lambda r: r**2 / np.expm1(r), -0.35, 0.35, 5)
    fit("log", lambda f: (np.log1p(f) - f) / f**2, lambda f: f**2 / np.log1p(f), -0.293, 0.415, 8)
    fit(
        "sin",
        lambda s: (np.sin(sqrt(s)) / sqrt(s) - 1) / s,
        lambda s: s * sqrt(s) / np.sin(sqrt(s)),
        0,
        1.6**2,
        3,
    )
    fit("erf near 0", lambda s: erf(sqrt(s)) / sqrt(s) - 1, np.ones_like, 0, 1, 6)
    fit("erf tail", lambda t: np.log(erfc(t + 1)), lambda t: erfc(t + 1), 0, 3, 7)
    fit("exp", lambda r: np.expm1(r) / r, lambda r: r / np.exp(r), -0.35, 0.35, 4)
    fit("exp2", lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5, 4)
    fit("erfc", lambda x: np.log2(erfc(x)) / x, lambda x: x * erfc(x) * (1 + x), 0, 4.5, 7)
    fit("rough erf", lambda s: erf(sqrt(s)) / sqrt(s), sqrt, 0, 3**2, 8)
    fit("rough exp2", lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5, 3)


if __name__ == "__main__":
    main()
