"""Prints the polynomials of the headers in pycompile/inductor/cpp, highest coefficient first, with their errors."""

import mpmath as mp

mp.mp.dps = 80
TINY = mp.mpf(10) ** -12  # in place of 0, where the quotients below are 0 / 0
QUARTER_TURN = (1.04 * mp.pi / 4) ** 2  # with a margin, as the quadrant of a large argument is only estimated


def odd_tail(function):
    """P, where function(x) = x + x^3 P(x^2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def stirling_tail(z):
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def erf_root(count):
    """P, where erfc(a) = (1 + a P(a) / 16)^-16, by least squares of the relative error in erf. And that error."""
    points = [3 - 3 * mp.cospi((at + 0.5) / 120) for at in range(120)]
    targets = [16 * (mp.erfc(a) ** (-1 / mp.mpf(16)) - 1) / a for a in points]
    weights = [a * mp.erfc(a) ** (17 / mp.mpf(16)) / mp.erf(a) for a in points]
    rows = mp.matrix([[w * a**power for power in reversed(range(count))] for a, w in zip(points, weights, strict=True)])
    wanted = mp.matrix([w * target for w, target in zip(weights, targets, strict=True)])
    coefficients = mp.lu_solve(rows, wanted)
    return list(coefficients), mp.norm(rows * coefficients - wanted, mp.inf)


def erfc_quotient(degree, end):
    """P and Q, where exp(a^2) erfc(a) = P(a) / Q(a) and both end in 1, by reweighted least squares. And the error."""
    places = [end / (end + 3) * (1 - mp.cospi((at + 0.5) / 80)) / 2 for at in range(80)]
    points = [(a, mp.exp(a * a) * mp.erfc(a)) for a in (3 * t / (1 - t) for t in places)]
    below = [1]
    for _ in range(5):
        weighted = [(a, f, 1 / (f * mp.polyval(below, a))) for a, f in points]
        powers = range(degree + 1, 0, -1)
        rows = [[*[w * a**n for n in powers[1:]], *[-w * f * a**n for n in powers]] for a, f, w in weighted]
        found = list(mp.lu_solve(mp.matrix(rows), mp.matrix([w * (f - 1) for _, f, w in weighted])))
        above, below = [*found[:degree], 1], [*found[degree:], 1]
    return above, below, max(abs(mp.polyval(above, a) / mp.polyval(below, a) / f - 1) for a, f in points)


def show(name, coefficients, error, digits):
    print(f"{name} {float(error):.1e}:", ", ".join(f"{float(x):.{digits}g}" for x in coefficients))


# The function, its interval, and the number of coefficients for float32 and for float64.
FITS = {
    "exp": (lambda r: (mp.expm1(r) - r) / r**2, (-0.347, 0.3471), None, 11),
    "exp2": (lambda r: (2**r - 1) / r, (-0.5, 0.5001), 6, 11),
    "atanh": (lambda z: (odd_tail(mp.atanh)(z) - mp.mpf(1) / 3) / z, (TINY, 0.0295), None, 7),
    "log2 in pow": (lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.log(2), (TINY, 0.0295), None, 5),
    "sin": (odd_tail(mp.sin), (TINY, QUARTER_TURN), 3, 7),
    "cos": (lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, (TINY, QUARTER_TURN), 4, 7),
    "atan": (odd_tail(mp.atan), (TINY, 1), 9, 21),
    "asin": (odd_tail(mp.asin), (TINY, 0.25), 6, 13),
    "lgamma near 2": (lambda t: mp.loggamma(2 + t) / t, (-0.5, 0.5001), 9, 19),
    "lgamma beyond 7.5": (stirling_tail, (TINY, 7.5**-2), 2, 6),
}

if __name__ == "__main__":
    for name, (function, interval, *counts) in FITS.items():
        for count, digits in zip(counts, (9, 17), strict=True):
            if count:
                show(name, *mp.chebyfit(function, interval, count, error=True), digits)
    show("erf", *erf_root(22), 17)
    for degree, end, digits in ((4, 10.1, 9), (9, 27.3, 17)):
        *quotient, error = erfc_quotient(degree, mp.mpf(end))
        for coefficients in quotient:
            show("erfc", coefficients, error, digits)
