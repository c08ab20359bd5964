// The remaining elementary functions, and the names by which kernels call all of them.
// It follows exponential.h and trigonometric.h.

// The error function.

// For a positive a, exp(a^2) erfc(a) is a quotient of polynomials whose terms do not cancel.
template <class X>
INLINE X vector_erfc(X x) {
  const X a = at_most(abs(x), constant<X>(28)), square = a * a;
  X above, below;
  if constexpr (is_single<X>) {
    above = polynomial(a, 0.0324471056, 0.227660016, 0.72844825, 1.23552541, 1);
    below = polynomial(a, 0.0575102735, 0.403544099, 1.319454, 2.39582196, 2.36390496, 1);
  } else {
    above = polynomial(a, 6.1680673122886524e-05, 0.0011761060122262501, 0.010973934354035588, 0.064835279260975084,
                       0.26530189571485568, 0.77711331441693321, 1.6297166969862071, 2.3693215333395963,
                       2.1883580301623504, 1);
    below = polynomial(a, 0.00010932614660346677, 0.002084593630390979, 0.019505455282137148, 0.11595983708039839,
                       0.47990610335628642, 1.4338138902405564, 3.1141276024807043, 4.8333471281023197,
                       5.1118586894565725, 3.3167371972578548, 1);
  }
  const X quotient = fma(above, fma(-a, a, square), above) / below;  // with what rounding the square lost
  const X result = quotient * vector_exp(-square);
  return x < 0 ? 2 - result : result;
}

template <class X>
INLINE X vector_erf(X x) {
  if constexpr (is_single<X>) {
    return float_erf(x);
  } else {
    // erfc(a) is (1 + a P(a) / 16)^-16. Each step squares, and keeps the power less 1, scaled so that none underflows.
    const X a = at_most(abs(x), constant<X>(6));
    X u =
        a * polynomial(a, -1.6524354484240058e-14, 4.3312197424647729e-13, -3.0964405284947912e-12,
                       -3.1749017499557379e-11, 8.9051124544376681e-10, -9.662820793808885e-09, 6.6482380686517929e-08,
                       -3.2238040323194196e-07, 1.1279084408770551e-06, -2.7200712752630428e-06, 3.4518509348262443e-06,
                       3.6716009024171944e-06, -2.8795795922739149e-05, 5.4334352859257572e-05, 6.1900196612088332e-05,
                       -0.00052954306009295508, 0.001697388346635559, 0.0037172040357216565, 0.0023842396319082729,
                       0.14860473342421429, 0.67640850814061193, 1.1283791670955123);
    u = fma(u * 0x1p-5, u, u), u = fma(u * 0x1p-4, u, u), u = fma(u * 0x1p-3, u, u), u = fma(u * 0x1p-2, u, u);
    return flip_sign(u / (u + 1), x);
  }
}

// The logarithm of the gamma function.

// Below 7.5, gamma(a + 1) = a gamma(a) leads to within 1/2 of 2. Beyond, it is Stirling's series.
template <class X>
INLINE X lgamma_of_positive(X a) {
  const X n = round(a), t = a - n, inverse = 1 / a;
  X product = n < 1 ? fma(a, a, a) : n < 2 ? a : constant<X>(1), near_two, tail;
  _Pragma("GCC unroll 5") for (int step = 2; step < 7; ++step) product *=
      n > Lane<X>(step) ? t + Lane<X>(step) : constant<X>(1);
  if constexpr (is_single<X>) {
    near_two = polynomial(t, -0.000250516214, 0.000570261381, -0.00118750515, 0.00287886489, -0.00738591811,
                          0.0205816258, -0.0673522942, 0.322467018, 0.422784335);
    tail = polynomial(inverse * inverse, -0.00276382961, 0.0833333024);
  } else {
    near_two =
        polynomial(t, -1.3214540456969544e-07, 2.7875266055950348e-07, -4.3258173460221254e-07, 9.2004094263294182e-07,
                   -2.0438791279926487e-06, 4.3847092595984596e-06, -9.4387212342895342e-06, 2.0505589704951016e-05,
                   -4.4926312527951499e-05, 9.94576736870595e-05, -0.00022315475407430916, 0.00050966951540263683,
                   -0.0011927539118396782, 0.002890510331034591, -0.0073855510286720697, 0.020580808427780376,
                   -0.067352301053198102, 0.32246703342411326, 0.42278433509846713);
    tail = polynomial(inverse * inverse, -0.0016209110012793478, 0.00083609078219714923, -0.00059518704947890281,
                      0.00079365058336620541, -0.0027777777774590962, 0.083333333333333259);
  }
  const X log = vector_log(n < 8 ? product : a);
  const X stirling = fma(a - Lane<X>(0.5), log - 1, fma(tail, inverse, constant<X>(0.41893853320467274)));
  return n < 8 ? fma(near_two, t, n < 2 ? 0 - log : log) : stirling;
}

// A negative x is reflected, so near the zeros between the poles the error is that of the two terms.
template <class X>
INLINE X vector_lgamma(X x) {
  const X a = abs(x), result = lgamma_of_positive(a);
  if (!any_lane(x < 0)) return result;
  const X sine = abs(ReducedAngle((a - round(a)) * Lane<X>(kPi)).sine(0));
  const X reflected = x < 0 ? -vector_log(a * sine * Lane<X>(1 / kPi)) - result : result;
  return or_library((x >= 0) | ((a > 0x1p-40f) & (a < 0x1p40f)), reflected, [&] { return libm_lgamma(x); });
}

// Others.

template <class X>
INLINE X vector_hypot(X x, X y) {
  const X sum = abs(x) + abs(y);
  const auto is_ordinary = (sum < kBeforeSquareOverflows<X>)&((sum > 0x1p16f / kBeforeSquareOverflows<X>) | (sum == 0));
  return or_library(is_ordinary, sqrt(fma(x, x, y * y)), [&] { return libm_hypot(x, y); });
}

// It is exact. The rounded quotient is right or one too large, and either remainder fits. Unused lanes divide by zero.
template <class X>
INLINE X vector_fmod(X x, X y) {
  const X a = abs(x), b = abs(y), quotient = trunc(a / b), rest = fma(-quotient, b, a);
  const auto is_ordinary = ((quotient < Lane<X>(is_single<X> ? 0x1p23 : 0x1p52)) | (b == 0)) & (b < Lane<X>(kInfinity));
  return or_library(is_ordinary, copysign(rest < 0 ? rest + b : rest, x), [&] { return libm_fmod(x, y); });
}

// Kernels call the functions by their plain names. Fewer lanes than fill a register go through the same instructions,
// so that an element's value does not depend on its place.
template <class Function, class X, class... More>
INLINE X in_whole_register(Function function, X x, More... more) {
  if constexpr (sizeof(X) >= 16) {
    return function(x, more...);
  } else {
    constexpr int count = 16 / sizeof(Lane<X>);
    auto repeated = [](X few) {
      return by_lane<Lane<X>, count>(count, [&](int lane) { return few[lane % lanes<X>]; });
    };
    const auto result = function(repeated(x), repeated(more)...);
    __builtin_memcpy(&x, &result, sizeof x);
    return x;
  }
}

template <class X>
#if defined(__aarch64__)
constexpr bool has_fma = sizeof(X) <= 16;
#else
constexpr bool has_fma = in_register<V<char, (sizeof(X) < 16 ? 16 : sizeof(X))> >;
#endif

#define ELEMENTARY(name, is_inline_without_fma)                                                       \
  template <class X, class... More>                                                                   \
  INLINE X name(X x, More... more) {                                                                  \
    if constexpr (has_fma<X> || (is_inline_without_fma && is_single<X>))                              \
      return in_whole_register([](auto... all) ALWAYS { return vector_##name(all...); }, x, more...); \
    else                                                                                              \
      return libm_##name(x, more...);                                                                 \
  }
ELEMENTARY(exp, true);
ELEMENTARY(expm1, true);
ELEMENTARY(log, true);
ELEMENTARY(log1p, true);
ELEMENTARY(tanh, true);
ELEMENTARY(erf, true);
ELEMENTARY(exp2, false);
ELEMENTARY(log2, false);
ELEMENTARY(log10, false);
ELEMENTARY(pow, false);
ELEMENTARY(sinh, false);
ELEMENTARY(cosh, false);
ELEMENTARY(asinh, false);
ELEMENTARY(acosh, false);
ELEMENTARY(atanh, false);
ELEMENTARY(sin, false);
ELEMENTARY(cos, false);
ELEMENTARY(tan, false);
ELEMENTARY(atan2, false);
ELEMENTARY(atan, false);
ELEMENTARY(asin, false);
ELEMENTARY(acos, false);
ELEMENTARY(erfc, false);
ELEMENTARY(hypot, false);
ELEMENTARY(fmod, false);
ELEMENTARY(lgamma, false);
