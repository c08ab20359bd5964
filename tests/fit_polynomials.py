"""Prints the polynomials of pycompile/inductor/cpp/elementary.h, highest coefficient first, with their errors."""

import mpmath as mp

mp.mp.dps = 50
TINY = mp.mpf(10) ** -12  # in place of 0, where the quotients below are 0 / 0
QUARTER_TURN = (1.04 * mp.pi / 4) ** 2  # with a margin, as the quadrant of a large argument is only estimated


def odd_tail(function):
    """P, where function(x) = x + x^3 P(x^2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def scaled_erfc(t):
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


# The function, its interval, and the number of coefficients for float32 and for float64.
FITS = {
    "exp": (lambda r: (mp.expm1(r) - r) / r**2, (-0.347, 0.3471), None, 11),
    "atanh": (lambda z: (odd_tail(mp.atanh)(z) - mp.mpf(1) / 3) / z, (TINY, 0.0295), None, 7),
    "sin": (odd_tail(mp.sin), (TINY, QUARTER_TURN), 3, 7),
    "cos": (lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, (TINY, QUARTER_TURN), 4, 7),
    "atan": (odd_tail(mp.atan), (TINY, 1), 9, 21),
    "asin": (odd_tail(mp.asin), (TINY, 0.25), 6, 13),
    "erf": (lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z), (TINY, 1), None, 12),
    "erfc": (scaled_erfc, (-1, 0.81), 11, 24),
}

if __name__ == "__main__":
    for name, (function, interval, *counts) in FITS.items():
        for count, digits in zip(counts, (9, 17), strict=True):
            if count:
                coefficients, error = mp.chebyfit(function, interval, count, error=True)
                print(f"{name} {float(error):.1e}:", ", ".join(f"{float(x):.{digits}g}" for x in coefficients))
