// Exponentials, logarithms, powers, hyperbolic functions and the erf of float32. It follows approximation.h.

// The commonest functions of float32, which are inline on every host.

// x = n ln 2 + r, in float32. exp(x) is (1 + r + r^2 series) 2^n, or zero if x is at most `least`.
template <class X>
struct FloatExp {
  ALWAYS explicit FloatExp(X x, double least = -104) : power(within(x, -110, 89), kLog2E, least) {
    r = accumulate(accumulate(power.x, power.n, constant<X>(-0.693145752f)), power.n, constant<X>(-1.42860677e-6f));
    series = polynomial(r, 0.00138146019f, 0.00836871542f, 0.0416683879f, 0.166665206f, 0.499999934f);
  }

  ALWAYS X exp() const { return power.times(fma(fma(series, r, constant<X>(1)), r, constant<X>(1))); }

  ALWAYS X expm1() const {
    const X small = fma(series, r * r, r), scale = power.times(constant<X>(1));
    return power.x == 0 ? power.x : power.x > 80.f ? power.times(small + 1) : fma(small, scale, scale - 1);
  }

  PowerOfTwo<X> power;
  X r, series;
};

// x = 2^n m, with m from `top` / 2 to `top`. In AVX-512, n or m is not finite where the logarithm of x is not.
template <class X>
INLINE X split_by_instructions(X x, double top, X& n) {
  X m;
  PACKED("vgetexpp", "%1, %0", : "=v"(n) : "v"(x));
  PACKED("vgetmantp", "$12, %1, %0", : "=v"(m) : "v"(x));  // from 1 to 2, or NaN if x is negative
  const auto is_large = m >= Lane<X>(top);
  n = is_large ? n + 1 : n;
  return is_large ? m * Lane<X>(0.5) : m;
}

// `result`, or else what every logarithm of x is.
template <class X>
INLINE X unless_special(X x, X result) {
  if constexpr (has_avx512<X>) return result;
  const X special = x == 0 ? constant<X>(-kInfinity) : x < 0 ? constant<X>(__builtin_nan("")) : x;
  return (x > 0) & (x < Lane<X>(kInfinity)) ? result : special;
}

// x = 2^n m, with m between 2/3 and 4/3. Gives what `combine` makes of n and log(m), or what every logarithm of x is.
template <class X, class Combine>
INLINE X float_log(X x, Combine combine) {
  X n, m;
  if constexpr (has_avx512<X>) {
    m = split_by_instructions(x, 4.f / 3, n);
  } else {
    Mask<X> is_tiny = x < 0x1p-126f, bits = (Mask<X>)(is_tiny ? x * 0x1p23f : x), whole = (bits - 0x3f2aaaab) >> 23;
    m = (X)(bits - (whole << 23)), n = cast<float>(whole - (is_tiny & 23));
  }
  const X f = m - 1, series = polynomial(f, -0.129489578f, 0.140047689f, -0.12167156f, 0.140011584f, -0.166823056f,
                                         0.200107477f, -0.249997175f, 0.333332084f, -0.5f);
  return unless_special(x, combine(n, fma(series, f * f, f)));
}

template <class X>
INLINE X float_tanh(X x) {
  x = within(x, -9.f, 9.f);
  X square = x * x;
  X above = polynomial(square, 1.34197606e-8f, 2.06612137e-5f, 0.00349899291f, 0.133839775f, 1.f);
  X below = polynomial(square, 7.80470292e-7f, 0.000329103333f, 0.0258901941f, 0.46717299f, 1.f);
  return within(x * above / below, -1.f, 1.f);
}

template <class X>
INLINE X float_erf(X x) {
  x = within(x, -3.92f, 3.92f);
  X square = x * x;
  X above =
      polynomial(square, 2.05392203e-6f, 0.000284338203f, 0.00374273154f, 0.0526789733f, 0.189876818f, 1.12837917f);
  X below = polynomial(square, 3.81026263e-5f, 0.00115690856f, 0.0149237862f, 0.113890284f, 0.501606891f, 1.f);
  return within(x * above / below, -1.f, 1.f);
}

// The others need a fused multiply-add, and are left to the C library where there is none.

// Exponentials.

// x = n ln 2 + r, in float64. exp(x) is (1 + r + r^2 series) 2^n.
template <class X>
struct DoubleExp {
  ALWAYS explicit DoubleExp(X x) : power(within(x, -750, 710), kLog2E, -746) {
    high = fma(power.n, constant<X>(-kLn2), power.x);
    r = fma(power.n, constant<X>(-kLn2Low), high);
  }

  ALWAYS static X series(X r) {
    return polynomial(r, 2.0915668712465504e-09, 2.510535295938823e-08, 2.7557271012124399e-07, 2.7557255073124777e-06,
                      2.4801587327977992e-05, 0.00019841269875078824, 0.001388888888888285, 0.0083333333333260613,
                      0.041666666666666671, 0.16666666666666671, 0.5);
  }

  ALWAYS X exp() const { return power.times(fma(series(r), r * r, r) + 1); }

  ALWAYS X expm1() const {
    const X small = fma(series(r), r * r, r), scale = power.times(constant<X>(1));
    return power.x == 0 ? power.x : power.x > 700 ? power.times(small + 1) : fma(small, scale, scale - 1);
  }

  // exp(x + low), rounded once, so that a power which float64 holds comes out exactly.
  ALWAYS X extended_exp(X low) const {
    const X rest = fma(power.n, constant<X>(-kLn2Low), abs(low) < 0x1p-30 ? low : X{}), whole = high + rest;
    const Extended<X> sum = exact_sum(constant<X>(1), whole);
    return power.times(sum.high + (sum.low + fma(series(whole), whole * whole, (high - whole) + rest)));
  }

  PowerOfTwo<X> power;
  X high, r;
};

template <class X>
INLINE auto reduced_exp(X x) {
  if constexpr (is_single<X>)
    return FloatExp(x);
  else
    return DoubleExp(x);
}

template <class X>
INLINE X vector_exp(X x) {
  return reduced_exp(x).exp();
}

template <class X>
INLINE X vector_expm1(X x) {
  return reduced_exp(x).expm1();
}

// 2^f for an f from -1/2 to 1/2, in the precision of float32 or of float64.
template <bool IsSingle, class X>
INLINE X exp2_of_fraction(X f) {
  if constexpr (IsSingle)
    return polynomial(f, 0.00015453632, 0.00133908753, 0.00961808139, 0.0555035709, 0.240226508, 0.693147188, 1);
  else
    return fma(polynomial(f, 4.4551040215865666e-10, 7.0725895791959226e-09, 1.017806164013529e-07,
                          1.3215442569768799e-06, 1.5252733831400155e-05, 0.00015403530441765838, 0.0013333558146415717,
                          0.0096181291076068709, 0.055504108664821597, 0.24022650695910097, 0.69314718055994529),
               f, constant<X>(1));
}

template <class X>
INLINE X vector_exp2(X x) {
  const PowerOfTwo power(is_single<X> ? within(x, -160, 130) : within(x, -1080, 1030), 1, is_single<X> ? -151 : -1076);
  return power.times(exp2_of_fraction<is_single<X>>(power.x - power.n));
}

// Logarithms.

// x = 2^n m, with m between 1 / sqrt(2) and sqrt(2), in float64. log(m) is 2 atanh(s), for s = (m - 1) / (m + 1).
template <class X>
struct ReducedLog {
  ALWAYS explicit ReducedLog(X x) {
    if constexpr (has_avx512<X>) {
      m = split_by_instructions(x, 1.4142135623730951, n);
    } else {
      constexpr u64 root_half = 0x3fe6a09e667f3bcd;
      const auto is_tiny = x < 0x1p-1022;
      const Unsigned<X> bits = (Unsigned<X>)(is_tiny ? x * 0x1p54 : x) + (0x3ff0000000000000 - root_half);
      m = (X)((bits & 0xfffffffffffff) + root_half);
      n = (X)(bits >> 52 | 0x4330000000000000) - (is_tiny ? constant<X>(0x1p52 + 1077) : constant<X>(0x1p52 + 1023));
    }
  }

  // (atanh(s) - s - s^3 / 3) / s^5
  ALWAYS static X series(X square) {
    return polynomial(square, 0.064580442566070484, 0.066428786572617818, 0.076927904118142307, 0.09090904082364612,
                      0.1111111113580511, 0.14285714285668694, 0.20000000000000015);
  }

  ALWAYS X log_of_m() const {
    const X f = m - 1, s = f / (m + 1), square = s * s;  // 2 s is f - s f, whose first term is exact
    return fma(s, fma(square + square, fma(series(square), square, constant<X>(1.0 / 3)), -f), f);
  }

  // To about 65 bits. x must be positive and finite.
  ALWAYS Extended<X> extended_log() const {
    const Extended<X> below = exact_sum(constant<X>(1), m);  // m has the exponent of 1, or a lower one
    const X f = m - 1, inverse = 1 / below.high, high = f * inverse;
    const Extended<X> s{high, fma(-high, below.low, fma(-high, below.high, f)) * inverse}, square = s * s;
    const X beyond = fma(series(square.high), square.high + square.high, constant<X>(3.700743415417188e-17));
    const Extended<X> cubic = square * s * exact_sum(constant<X>(2.0 / 3), beyond);
    const Extended<X> whole = Extended<X>{n, X{}} * Extended<X>{constant<X>(kLn2), constant<X>(kLn2Low)};
    const Extended<X> first = exact_sum(whole.high, s.high + s.high), second = exact_sum(first.high, cubic.high);
    return exact_sum(second.high, (first.low + second.low) + (whole.low + cubic.low) + (s.low + s.low));
  }

  X m, n;
};

// As `float_log`, in either precision.
template <class X, class Combine>
INLINE X logarithm(X x, Combine combine) {
  if constexpr (is_single<X>) {
    return float_log(x, combine);
  } else {
    const ReducedLog reduced(x);
    return unless_special(x, combine(reduced.n, reduced.log_of_m()));
  }
}

template <class X>
INLINE X vector_log(X x) {
  return logarithm(x, [](X n, X log_of_m) ALWAYS { return fma(n, constant<X>(kLn2), log_of_m); });
}

template <class X>
INLINE X vector_log1p(X x) {
  const X sum = x + 1;  // the quotient makes up for its rounding
  return (sum == 1) | (x == Lane<X>(kInfinity)) ? x : vector_log(sum) * (x / (sum - 1));
}

// The next two are exact on the powers of their base.
template <class X>
INLINE X vector_log2(X x) {
  return logarithm(x, [](X n, X log_of_m) ALWAYS { return fma(log_of_m, constant<X>(kLog2E), n); });
}

template <class X>
INLINE X vector_log10(X x) {
  return logarithm(x, [](X n, X log_of_m) ALWAYS {
    const X rest = within(n, -2000, 2000) * Lane<X>(is_single<X> ? -1.432098883924482e-08 : -2.8037281277851704e-18);
    return fma(n, constant<X>(0.30102999566398120), fma(log_of_m, constant<X>(0.4342944819032518), rest));
  });
}

// x^y in float64, for numbers that come from float32 and a positive, finite x. It is good to 27 bits.
template <class X>
INLINE X short_pow(X x, X y) {
  constexpr u64 root_half = 0x3fe6a09e667f3bcd;
  const Unsigned<X> bits = (Unsigned<X>)x + (0x3ff0000000000000 - root_half);
  const X m = (X)((bits & 0xfffffffffffff) + root_half), n = (X)(bits >> 52 | 0x4330000000000000) - (0x1p52 + 1023);
  const X s = (m - 1) / (m + 1);
  const X series =
      polynomial(s * s, 0.34075670427953, 0.41167146505896, 0.57708360228932, 0.96179667327364, 2.8853900817901);
  const X power = within(fma(series, s, n) * y, -200, 200), shifted = power + (0x1.8p52 + 1023);
  return exp2_of_fraction<true>(power - (shifted - (0x1.8p52 + 1023))) * (X)((Unsigned<X>)shifted << 52);
}

template <class X>
INLINE X vector_pow(X x, X y) {
  const X base = abs(x), infinity = constant<X>(kInfinity), half = y * Lane<X>(0.5);
  X result;
  if constexpr (is_single<X>) {
    result = in_double([](auto a, auto b) ALWAYS { return short_pow(a, b); }, base, y);
  } else {
    const Extended<X> power = ReducedLog(base).extended_log() * Extended<X>{y, X{}};
    result = DoubleExp(power.high).extended_exp(power.low);
  }
  result = base == 0 ? (y > 0 ? X{} : y < 0 ? infinity : constant<X>(1)) : result;
  const auto is_whole = round(y) == y;
  result = is_whole & (round(half) != half) ? flip_sign(result, x) : result;
  result = (x < 0) & ~is_whole ? constant<X>(__builtin_nan("")) : result;
  return or_library((base < infinity) & (abs(y) < infinity), result, [&] { return libm_pow(x, y); });
}

// Hyperbolic functions.

template <class X>
INLINE X vector_tanh(X x) {
  if constexpr (is_single<X>) {
    return float_tanh(x);
  } else {
    const X t = vector_expm1(at_most(abs(x), constant<X>(20)) * 2);
    return flip_sign(t / (t + 2), x);
  }
}

template <class X>
constexpr Lane<X> kBeforeExpOverflows = is_single<X> ? 88 : 709;
template <class X>
constexpr Lane<X> kBeforeSquareOverflows = is_single<X> ? 0x1p62 : 0x1p510;

template <class X>
INLINE X vector_sinh(X x) {
  const X t = vector_expm1(abs(x)), result = flip_sign((t + t / (t + 1)) / 2, x);
  return or_library(abs(x) < kBeforeExpOverflows<X>, result, [&] { return libm_sinh(x); });
}

template <class X>
INLINE X vector_cosh(X x) {
  const X e = vector_exp(abs(x));
  return or_library(abs(x) < kBeforeExpOverflows<X>, (e + 1 / e) / 2, [&] { return libm_cosh(x); });
}

template <class X>
INLINE X vector_asinh(X x) {
  const X a = abs(x), result = vector_log1p(a + a * (a / (1 + sqrt(fma(a, a, constant<X>(1))))));
  return or_library(a < kBeforeSquareOverflows<X>, flip_sign(result, x), [&] { return libm_asinh(x); });
}

template <class X>
INLINE X vector_acosh(X x) {
  const X t = x - 1, result = x < 1 ? constant<X>(__builtin_nan("")) : vector_log1p(t + sqrt(fma(t, t, t + t)));
  return or_library(x < kBeforeSquareOverflows<X>, result, [&] { return libm_acosh(x); });
}

template <class X>
INLINE X vector_atanh(X x) {
  const X a = abs(x), result = flip_sign(vector_log1p((a + a) / (1 - a)) / 2, x);
  return a > 1 ? constant<X>(__builtin_nan("")) : result;
}
