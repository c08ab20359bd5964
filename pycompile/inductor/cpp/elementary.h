// Elementary functions of float32 and float64, inline. It follows prelude.h, and includes no headers either.
//
// The polynomials are near-minimax fits, most of them by tests/fit_polynomials.py. Rare arguments, such as huge angles,
// go to the C library lane by lane. tests/inductor/test_vector_math.py has the error bounds.

#define ALWAYS __attribute__((always_inline))

template <class X>
constexpr bool is_single = sizeof(Lane<X>) == 4;
template <class X>
using Integers = decltype(X{} < X{});  // as wide as the lanes, which is also what a comparison gives
template <class X>
using Unsigned = V<u64, lanes<X>>;

constexpr double kPi = 3.141592653589793, kLn2 = 0.6931471805599453, kLn2Low = 2.3190468138462996e-17;
constexpr double kLog2E = 1.4426950408889634, kInfinity = __builtin_inf();

template <class X>
INLINE X constant(double value) {
  return splat<Lane<X>, lanes<X>>(value);
}

// A long one is summed as its even and its odd terms, which need not wait for each other.
template <class X, class... Lower>
INLINE X polynomial(X x, double highest, double second, Lower... lower) {
  X ahead = constant<X>(highest), behind = constant<X>(second), next;
  if constexpr (sizeof...(lower) > 12) {
    ((next = fma(ahead, x * x, constant<X>(lower)), ahead = behind, behind = next), ...);
    return fma(ahead, x, behind);
  } else {
    next = fma(ahead, x, behind);
    ((next = fma(next, x, constant<X>(lower))), ...);
    return next;
  }
}

template <class X>
INLINE X within(X x, double low, double high) {
  return at_most(at_least(x, constant<X>(low)), constant<X>(high));
}

// The commonest functions of float32, which are inline on every host.

// x = n ln 2 + r. Gives exp(r) - 1, and 2^n as two factors so that it may underflow gradually or overflow.
template <class X>
INLINE X reduced_exp(X x, X& first_scale, X& second_scale) {
  auto constant = splat<float, lanes<X>>;
  x = within(x, -110.f, 89.f);
  X shifted = fma(x, constant(1.44269504f), constant(0x1.8p23f + 254)), n = shifted - (0x1.8p23f + 254);
  X r = accumulate(accumulate(x, n, constant(-0.693145752f)), n, constant(-1.42860677e-6f));
  Mask<X> exponents = (Mask<X>)shifted, half = exponents >> 1;
  // Where the result is zero, so is a factor: a product that underflows is slow, and masked softmax is full of them.
  first_scale = (X)(half << 23), second_scale = (X)((exponents - half) << 23 & (x > -104.f));
  return fma(polynomial(r, 0.00138146019f, 0.00836871542f, 0.0416683879f, 0.166665206f, 0.499999934f), r * r, r);
}

template <class X>
INLINE X float_exp(X x) {
  X first, second, small = reduced_exp(x, first, second);
  return fma(small, first, first) * second;
}

template <class X>
INLINE X float_expm1(X x) {
  X first, second, small = reduced_exp(x, first, second), scale = first * second;
  return x == 0 ? x : x > 80.f ? fma(small, first, first) * second : fma(small, scale, scale - 1.f);
}

// x = 2^n m, with m between 2/3 and 4/3. Gives what `combine` makes of n and log(m), or what every logarithm of x is.
template <class X, class Combine>
INLINE X float_log(X x, Combine combine) {
  auto constant = splat<float, lanes<X>>;
  Mask<X> is_tiny = x < 0x1p-126f, bits = (Mask<X>)(is_tiny ? x * 0x1p23f : x), n = (bits - 0x3f2aaaab) >> 23;
  X m = (X)(bits - (n << 23)) - 1.f;
  X series = polynomial(m, -0.129489578f, 0.140047689f, -0.12167156f, 0.140011584f, -0.166823056f, 0.200107477f,
                        -0.249997175f, 0.333332084f, -0.5f);
  X result = combine(cast<float>(n - (is_tiny & 23)), fma(series, m * m, m));
  X special = x == 0 ? constant(-__builtin_inff()) : x < 0 ? constant(__builtin_nanf("")) : x;
  return (x > 0) & (x < __builtin_inff()) ? result : special;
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

LIBM(libm_exp, exp);
LIBM(libm_expm1, expm1);
LIBM(libm_log, log);
LIBM(libm_log1p, log1p);
LIBM(libm_tanh, tanh);
LIBM(libm_erf, erf);
LIBM(libm_exp2, exp2);
LIBM(libm_log2, log2);
LIBM(libm_log10, log10);
LIBM(libm_pow, pow);
LIBM(libm_sinh, sinh);
LIBM(libm_cosh, cosh);
LIBM(libm_asinh, asinh);
LIBM(libm_acosh, acosh);
LIBM(libm_atanh, atanh);
LIBM(libm_sin, sin);
LIBM(libm_cos, cos);
LIBM(libm_tan, tan);
LIBM(libm_atan2, atan2);
LIBM(libm_atan, atan);
LIBM(libm_asin, asin);
LIBM(libm_acos, acos);
LIBM(libm_erfc, erfc);
LIBM(libm_hypot, hypot);
LIBM(libm_fmod, fmod);
LIBM(libm_lgamma, lgamma);

// `result` in the lanes that are ordinary. The others get what `library` gives, which is called only if there are any.
template <class X, class Library>
INLINE X or_library(Integers<X> is_ordinary, X result, Library library) {
  if (__builtin_expect(any_lane(~is_ordinary), 0)) return is_ordinary ? result : library();
  return result;
}

// A function of float64, on the two halves of a vector of float32.
template <class Function, class X, class... More>
INLINE X in_double(Function function, X x, More... more) {
  using Wide = V<double, lanes<X> / 2>;
  using Half = V<float, lanes<X> / 2>;
  auto half = [](X whole, int at) ALWAYS {
    Half halves[2];
    __builtin_memcpy(halves, &whole, sizeof whole);
    Wide wide;
    if constexpr (sizeof(Half) < 32)
      wide = cast<double>(halves[at]);
    else
      asm("vcvtps2pd %1, %0" : "=v"(wide) : "v"(halves[at]));  // compilers convert two lanes at a time
    return wide;
  };
  const Half low = cast<float>(function(half(x, 0), half(more, 0)...));
  const Half high = cast<float>(function(half(x, 1), half(more, 1)...));
  if constexpr (lanes<X> == 16)
    asm("vinsertf32x8 $1, %2, %g1, %0" : "=v"(x) : "v"(low), "v"(high));
  else if constexpr (lanes<X> == 8)
    asm("vinsertf128 $1, %2, %t1, %0" : "=x"(x) : "x"(low), "x"(high));
  else
    x = X{low[0], low[1], high[0], high[1]};
  return x;
}

// x times the sign of `sign`.
template <class X>
INLINE X flip_sign(X x, X sign) {
  return (X)((Integers<X>)x ^ ((Integers<X>)sign & (Integers<X>)-X{}));
}

// A number as an unevaluated sum, which has twice the precision.
template <class X>
struct Extended {
  X high, low;
};

// The exact sum, if `a` is zero or no smaller than `b`.
template <class X>
INLINE Extended<X> exact_sum(X a, X b) {
  const X high = a + b;
  return {high, (a - high) + b};
}

template <class X>
INLINE Extended<X> operator*(Extended<X> a, Extended<X> b) {
  const X high = a.high * b.high;
  return {high, fma(a.high, b.low, fma(a.low, b.high, fma(a.high, b.high, -high)))};
}

// Exponentials.

// x = n ln 2 + r, in float64. exp(x) is (1 + r + tail) times the two scales, which have the product 2^n.
template <class X>
struct ReducedExp {
  ALWAYS explicit ReducedExp(X x, X low = X{}) {
    const X clamped = within(x, -750, 710), shifted = fma(clamped, constant<X>(kLog2E), constant<X>(0x1.8p52 + 2046));
    const X n = shifted - (0x1.8p52 + 2046);
    const X high = fma(n, constant<X>(-kLn2), clamped), rest = fma(n, constant<X>(-kLn2Low), x == clamped ? low : X{});
    r = high + rest;
    const X series =
        polynomial(r, 2.0915668712465504e-09, 2.510535295938823e-08, 2.7557271012124399e-07, 2.7557255073124777e-06,
                   2.4801587327977992e-05, 0.00019841269875078824, 0.001388888888888285, 0.0083333333333260613,
                   0.041666666666666671, 0.16666666666666671, 0.5);
    tail = fma(series, r * r, (high - r) + rest);
    const Unsigned<X> exponents = (Unsigned<X>)shifted, half = exponents >> 1;
    first_scale = (X)(half << 52), second_scale = x > -746 ? (X)((exponents - half) << 52) : X{};
  }

  // It rounds once, so that a power which float64 holds comes out exactly.
  ALWAYS X exp() const {
    const Extended<X> sum = exact_sum(constant<X>(1), r);
    return (sum.high + (sum.low + tail)) * first_scale * second_scale;
  }

  X r, tail, first_scale, second_scale;
};

template <class X>
INLINE X vector_exp(X x) {
  if constexpr (is_single<X>)
    return float_exp(x);
  else
    return ReducedExp(x).exp();
}

template <class X>
INLINE X vector_expm1(X x) {
  if constexpr (is_single<X>) {
    return float_expm1(x);
  } else {
    const ReducedExp reduced(x);
    const X scale = reduced.first_scale * reduced.second_scale;
    return x == 0 ? x : x > 700 ? reduced.exp() : fma(reduced.r + reduced.tail, scale, scale - 1);
  }
}

// 2^f for an f from -1/2 to 1/2, in the precision of float32 or of float64.
template <bool IsSingle, class X>
INLINE X exp2_of_fraction(X f) {
  if constexpr (IsSingle)
    return polynomial(f, 0.00015453632, 0.00133908753, 0.00961808139, 0.0555035709, 0.240226508, 0.693147188, 1);
  else
    return polynomial(f, 4.4551040215865666e-10, 7.0725895791959226e-09, 1.017806164013529e-07, 1.3215442569768799e-06,
                      1.5252733831400155e-05, 0.00015403530441765838, 0.0013333558146415717, 0.0096181291076068709,
                      0.055504108664821597, 0.24022650695910097, 0.69314718055994529, 1);
}

template <class X>
INLINE X vector_exp2(X x) {
  if constexpr (is_single<X>) {
    const X clamped = within(x, -160, 130), shifted = clamped + (0x1.8p23f + 254);
    const Mask<X> exponents = (Mask<X>)shifted, half = exponents >> 1;
    const X power = exp2_of_fraction<true>(clamped - (shifted - (0x1.8p23f + 254)));
    return power * (X)(half << 23) * (X)((exponents - half) << 23 & (x > -151.f));
  } else {
    const X clamped = within(x, -1080, 1030), shifted = clamped + (0x1.8p52 + 2046);
    const Unsigned<X> exponents = (Unsigned<X>)shifted, half = exponents >> 1;
    const X power = exp2_of_fraction<false>(clamped - (shifted - (0x1.8p52 + 2046)));
    return power * (X)(half << 52) * (x > -1076 ? (X)((exponents - half) << 52) : X{});
  }
}

// Logarithms.

// x = 2^n m, with m between 1 / sqrt(2) and sqrt(2), in float64. log(m) is 2 atanh(s), for s = (m - 1) / (m + 1).
template <class X>
struct ReducedLog {
  ALWAYS explicit ReducedLog(X x) : x(x) {
    constexpr u64 root_half = 0x3fe6a09e667f3bcd;
    const auto is_tiny = x < 0x1p-1022;
    const Unsigned<X> bits = (Unsigned<X>)(is_tiny ? x * 0x1p54 : x) + (0x3ff0000000000000 - root_half);
    m = (X)((bits & 0xfffffffffffff) + root_half);
    n = (X)(bits >> 52 | 0x4330000000000000) - (is_tiny ? constant<X>(0x1p52 + 1077) : constant<X>(0x1p52 + 1023));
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

  // `result`, or else what every logarithm of x is.
  ALWAYS X unless_special(X result) const {
    const X special = x == 0 ? constant<X>(-kInfinity) : x < 0 ? constant<X>(__builtin_nan("")) : x;
    return (x > 0) & (x < kInfinity) ? result : special;
  }

  X x, m, n;
};

// As `float_log`, in either precision.
template <class X, class Combine>
INLINE X logarithm(X x, Combine combine) {
  if constexpr (is_single<X>) {
    return float_log(x, combine);
  } else {
    const ReducedLog reduced(x);
    return reduced.unless_special(combine(reduced.n, reduced.log_of_m()));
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
    const X rest = n * Lane<X>(is_single<X> ? -1.432098883924482e-08 : -2.8037281277851704e-18);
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
    result = ReducedExp(power.high, power.low).exp();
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

// Trigonometric functions.

// |x| = quadrant * pi / 2 + r, with pi / 2 in three parts (Cody and Waite).
template <class X>
struct ReducedAngle {
  ALWAYS explicit ReducedAngle(X x) {
    const X a = abs(x), shift = constant<X>(is_single<X> ? 0x1.8p23 : 0x1.8p52);
    const X shifted = fma(a, constant<X>(2 / kPi), shift), n = shifted - shift;
    X r = fma(n, constant<X>(-kPi / 2), a);
    r = fma(n, constant<X>(is_single<X> ? 4.371138828673793e-08 : -6.123233995736766e-17), r);
    r = fma(n, constant<X>(is_single<X> ? 1.7151245100058819e-15 : 1.4973849048591698e-33), r);
    const X z = r * r;
    if constexpr (is_single<X>) {
      sin = fma(polynomial(z, -0.000195673559, 0.00833264934, -0.166666641), z * r, r);
      cos = polynomial(z, 2.44364151e-05, -0.00138873694, 0.0416666464, -0.5, 1);
    } else {
      sin =
          fma(polynomial(z, -7.581783469874627e-13, 1.6058444862781821e-10, -2.5052105662479756e-08,
                         2.7557319217629647e-06, -0.00019841269841262775, 0.0083333333333333297, -0.16666666666666666),
              z * r, r);
      cos = polynomial(z, -1.1359653295455686e-11, 2.0875739390301856e-09, -2.7557314598296543e-07,
                       2.4801587290789952e-05, -0.0013888888888876885, 0.041666666666666616, -0.5, 1);
    }
    quadrant = (Integers<X>)shifted;
    is_accurate = a < Lane<X>(is_single<X> ? 0x1p17 : 0x1p40);
  }

  // The sine of |x| plus so many quarter turns.
  ALWAYS X sine(int turns) const {
    const Integers<X> turned = quadrant + turns;
    return flip_sign(turned & 1 ? cos : sin, (X)(turned << (8 * sizeof(Lane<X>) - 2)));
  }

  X sin, cos;  // of r
  Integers<X> quadrant, is_accurate;
};

template <class X>
INLINE X vector_sin(X x) {
  const ReducedAngle angle(x);
  return or_library(angle.is_accurate, flip_sign(angle.sine(0), x), [&] { return libm_sin(x); });
}

template <class X>
INLINE X vector_cos(X x) {
  const ReducedAngle angle(x);
  return or_library(angle.is_accurate, angle.sine(1), [&] { return libm_cos(x); });
}

template <class X>
INLINE X vector_tan(X x) {
  const ReducedAngle angle(x);
  return or_library(angle.is_accurate, flip_sign(angle.sine(0) / angle.sine(1), x), [&] { return libm_tan(x); });
}

// `turns` times pi / 2, less x.
template <class X>
INLINE X quarter_turns_less(int turns, X x) {
  const Lane<X> low = is_single<X> ? -4.371138828673793e-08 : 6.123233995736766e-17;
  return Lane<X>(turns * kPi / 2) - (x - turns * low);
}

template <class X>
INLINE X vector_atan2(X y, X x) {
  const X a = abs(y), b = abs(x);
  const auto is_steep = a > b;
  X t = (is_steep ? b : a) / (is_steep ? a : b), series;
  t = a == b ? (a == 0 ? X{} : constant<X>(1)) : t;
  if constexpr (is_single<X>)
    series = polynomial(t * t, -0.00238699732, 0.0135077714, -0.035871539, 0.0625016944, -0.0865688043, 0.110337641,
                        -0.142785687, 0.199997393, -0.333333317);
  else
    series = polynomial(t * t, -1.1832505417458077e-05, 0.00013687248531380763, -0.0007518472526925902,
                        0.0026229778918920284, -0.0065756833441233007, 0.012756172907652435, -0.020238706986346919,
                        0.027567942297304703, -0.033750132001592999, 0.038726402140412307, -0.04308119655329895,
                        0.047520867735764714, -0.052612657357094084, 0.05882074956371286, -0.066666364357776911,
                        0.076923053546786552, -0.090909089695574027, 0.11111111107234799, -0.14285714285648404,
                        0.19999999999999554, -0.33333333333333331);
  X angle = fma(series, t * t * t, t);
  angle = is_steep ? quarter_turns_less(1, angle) : angle;
  return flip_sign((Integers<X>)x < 0 ? quarter_turns_less(2, angle) : angle, y);
}

template <class X>
INLINE X vector_atan(X x) {
  return vector_atan2(x, constant<X>(1));
}

// asin(a) for an `a` from 0 to 1/2, and acos(a) / 2 for a larger one.
template <class X>
INLINE X reduced_asin(X a) {
  const auto is_large = a > Lane<X>(0.5);
  const X z = is_large ? (1 - a) / 2 : a * a, s = is_large ? sqrt(z) : a;
  if constexpr (is_single<X>)
    return fma(polynomial(z, 0.0336908472, 0.0171492384, 0.0311006627, 0.0445994015, 0.0750009454, 0.166666663), z * s,
               s);
  else
    return fma(polynomial(z, 0.028757851367602328, -0.014851887071528912, 0.017400879442887152, 0.0054575067185637822,
                          0.0103228143502052, 0.011479177415181617, 0.013971212973553311, 0.017352392720869945,
                          0.022372172942149889, 0.030381944138531247, 0.044642857146355429, 0.074999999999984329,
                          0.16666666666666669),
               z * s, s);
}

template <class X>
INLINE X vector_asin(X x) {
  const X angle = reduced_asin(abs(x));
  return flip_sign(abs(x) > Lane<X>(0.5) ? quarter_turns_less(1, angle + angle) : angle, x);
}

template <class X>
INLINE X vector_acos(X x) {
  const X angle = reduced_asin(abs(x)), twice = angle + angle;
  return abs(x) > Lane<X>(0.5) ? (x < 0 ? quarter_turns_less(2, twice) : twice)
                               : quarter_turns_less(1, flip_sign(angle, x));
}

// The error function.

// (1 + 2a) exp(a^2) erfc(a) is nearly constant, and a polynomial in (a - 3) / (a + 3) (Shepherd and Laframboise).
template <class X>
INLINE X erfc_of_positive(X a) {
  a = at_most(a, constant<X>(28));
  const X t = (a - 3) / (a + 3), square = a * a;
  X series;
  if constexpr (is_single<X>)
    series = polynomial(t, -0.000178057114, -0.000594872364, 0.00202109679, 0.00241745384, -0.0238511187, 0.0683390901,
                        -0.119253816, 0.129641478, -0.0475639967, -0.135620976, 1.25300808);
  else
    series =
        polynomial(t, -1.0358900264625362e-09, -6.3815613179714654e-09, -5.787278757258717e-09, 4.0865043012550851e-08,
                   8.9680788178220013e-08, -1.4374854814582059e-07, -6.0543414151259038e-07, 3.6041391424553632e-07,
                   3.4659462701127177e-06, -7.3405576327029396e-07, -2.0098140104326459e-05, 4.950525896802342e-06,
                   0.00012509875605411683, -0.00010516005900216758, -0.00077983217817383739, 0.0018886903980503897,
                   0.0025293918070282808, -0.02377051492195735, 0.068308027344462507, -0.11927366341516651,
                   0.12964515870274859, -0.047562294353453112, -0.13562110612458109, 1.2530080582697296);
  const X scaled = series / fma(a, constant<X>(2), constant<X>(1));
  return fma(scaled, fma(-a, a, square), scaled) * vector_exp(-square);  // with what rounding the square lost
}

template <class X>
INLINE X vector_erfc(X x) {
  const X result = erfc_of_positive(abs(x));
  return x == 0 ? constant<X>(1) : x < 0 ? 2 - result : result;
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

// It is exact. The rounded quotient is right or one too large, and either remainder fits.
template <class X>
INLINE X vector_fmod(X x, X y) {
  const X a = abs(x), b = abs(y), quotient = trunc(a / b), rest = fma(-quotient, b, a);
  const auto is_ordinary = (quotient < Lane<X>(is_single<X> ? 0x1p23 : 0x1p52)) & (b < Lane<X>(kInfinity));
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
constexpr bool has_fma = in_register<V<char, (sizeof(X) < 16 ? 16 : sizeof(X))>>;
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
