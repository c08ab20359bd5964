// What the elementary functions of float32 and float64 are written in. It follows prelude.h.
//
// The polynomials are near-minimax fits, most of them by tests/fit_polynomials.py. Rare arguments, such as huge angles,
// go to the C library lane by lane. tests/inductor/test_vector_math.py has the error bounds.

#define ALWAYS __attribute__((always_inline))

template <class X>
constexpr bool is_single = sizeof(Lane<X>) == 4;
template <class X>
using Integers = decltype(X{} < X{});  // as wide as the lanes, which is also what a comparison gives
unsigned unsigned_like(float);
u64 unsigned_like(double);
template <class X>
using Unsigned = V<decltype(unsigned_like(Lane<X>{})), lanes<X>>;

constexpr double kPi = 3.141592653589793, kLn2 = 0.6931471805599453, kLn2Low = 2.3190468138462996e-17;
constexpr double kLog2E = 1.4426950408889634, kInfinity = __builtin_inf();

template <class X>
INLINE X constant(double value) {
  return splat<Lane<X>, lanes<X>>(value);
}

// Four chains of Horner's rule in x^4, which need not wait for each other.
template <class X, class... Lower>
INLINE X long_polynomial(X x, double first, double second, double third, double fourth, Lower... lower) {
  const X square = x * x, power = square * square;
  X a = constant<X>(first), b = constant<X>(second), c = constant<X>(third), d = constant<X>(fourth), next;
  ((next = fma(a, power, constant<X>(lower)), a = b, b = c, c = d, d = next), ...);
  return fma(fma(a, x, b), square, fma(c, x, d));
}

template <class X, class... Lower>
INLINE X polynomial(X x, double highest, Lower... lower) {
  if constexpr (sizeof...(lower) >= 10) return long_polynomial(x, highest, lower...);
  X sum = constant<X>(highest);
  ((sum = fma(sum, x, constant<X>(lower))), ...);
  return sum;
}

template <class X>
INLINE X within(X x, double low, double high) {
  return at_most(at_least(x, constant<X>(low)), constant<X>(high));
}

// 2^n, for the whole number nearest to x times a factor. It is zero where x is at most `least`: a product that
// underflows is slow, and masked softmax is full of them.
template <class X>
struct PowerOfTwo {
  ALWAYS PowerOfTwo(X x, double factor, double least)
      : x(x),
        least(constant<X>(least)),
        shifted(fma(x, constant<X>(factor), constant<X>(kShift))),
        n(shifted - kShift) {}

  // The product may underflow gradually, or overflow.
  ALWAYS X times(X value) const {
    if constexpr (has_avx512<X>) {
      unsigned short is_above;
      PACKED("vcmpnle_uqp", "%2, %1, %0", : "=Yk"(is_above) : "v"(x), "vm"(least));
      PACKED("vscalefp", "%2, %1, %0%{%3%}%{z%}", : "=v"(value) : "v"(value), "v"(n), "Yk"(is_above));
      return value;
    } else {
      constexpr int fraction = is_single<X> ? 23 : 52;
      const Unsigned<X> exponents = (Unsigned<X>)shifted, half = exponents >> 1;
      return value * (X)(half << fraction) * (X)((exponents - half) << fraction & (Unsigned<X>)(x > least));
    }
  }

  // Adding it rounds to a whole number, and leaves the biased exponents of two factors in the low bits.
  static constexpr Lane<X> kShift = is_single<X> ? 0x1.8p23 + 254 : 0x1.8p52 + 2046;
  X x, least, shifted, n;
};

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
