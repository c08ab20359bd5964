// Trigonometric functions and their inverses. It follows approximation.h.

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
