// Loads and stores that shuffle: of every other element, at the edges of padding, and of complex numbers.
// It follows prelude.h.

// The lanes that `picks` names, counting on from those of `a` to those of `b`.
template <class X, class Picks>
INLINE X shuffled(X a, X b, Picks picks) {
#if defined(__clang__)
  X result;
  _Pragma("unroll") for (int lane = 0; lane < lanes<X>; ++lane) result[lane] =
      (picks[lane] < lanes<X> ? a : b)[picks[lane] % lanes<X>];
  return result;
#else
  return __builtin_shuffle(a, b, __builtin_convertvector(picks, decltype(a < b)));  // unlike `cast`, it folds
#endif
}

// from[0], from[2] and so on. The two loads overlap, so that neither passes the last of these.
template <int N, class T>
INLINE auto load_every_other(const T* from, int count) {
  if constexpr (N > 1)
    if (count == N) {
      const V<int, N> twice = ramp<int, N>() * 2;
      return shuffled(load<N>(from, N), load<N>(from + N - 1, N), twice - (twice >= N));
    }
  return gather<N>(from, count, [](int lane) { return 2 * lane; });
}

// How far each lane's position is from the first's, where positions rise by `Step` from `start` and are then clamped.
template <int N, int Step, class Position>
INLINE V<int, N> clamped_offsets(i64 start, int count, Position position) {
  const i64 first = position(0);
  const V<int, N> last = splat<int, N>(position(count - 1) - first);
  const V<int, N> offsets = ramp<int, N>() * Step + int(max(min(start - first, 0), -Step * N));
  const V<int, N> above = offsets < 0 ? V<int, N>{} : offsets;
  return above < last ? above : last;
}

template <int N, int Step, class T, class Address>
INLINE auto load_clamped(const T* base, i64 start, int count, Address address) {
  const T* from = base + address(0);
  const int span = address(count - 1) - address(0) + 1;
  const auto low = load<N>(from, min(span, N)), high = Step > 1 ? load<N>(from + N, max(span - N, 0)) : low;
  return shuffled(low, high, clamped_offsets<N, Step>(start, count, address));
}

// Stores a[0], b[0], a[1], b[1] and so on.
template <class T, class X>
INLINE void store_interleaved(T* to, X a, X b, int count) {
  constexpr int n = lanes<X>;
  const Mask<X> picks = (ramp<int, n>() >> 1) + (ramp<int, n>() & 1) * n;
  store(to, shuffled(a, b, picks), min(2 * count, n));
  if (2 * count > n) store(to + n, shuffled(a, b, picks + n / 2), 2 * count - n);
}

// In memory its parts are numbers. In a kernel they are vectors, on which all arithmetic is written out.
template <class X>
struct Complex {
  X real, imag;
  auto operator[](int lane) const { return Complex<Lane<X>>{real[lane], imag[lane]}; }
};

template <class T, int N>
struct VectorOf<Complex<T>, N> {
  typedef Complex<V<T, N>> type;
};

template <class X>
INLINE Complex<X> complex(X real, X imag) {
  return {real, imag};
}

// For stores that accumulate.
template <class X>
INLINE Complex<X> operator+(Complex<X> z, Complex<X> w) {
  return {z.real + w.real, z.imag + w.imag};
}

// For `splat`.
template <class T, class X>
INLINE Complex<X> operator-(Complex<T> z, Complex<X> w) {
  return {z.real - w.real, z.imag - w.imag};
}

template <int N, class T>
INLINE V<Complex<T>, N> load(const Complex<T>* from, int count) {
  const V<T, N> low = load<N>(&from->real, min(2 * count, N)), high = load<N>(&from->real + N, max(2 * count - N, 0));
  return {shuffled(low, high, ramp<int, N>() * 2), shuffled(low, high, ramp<int, N>() * 2 + 1)};
}

template <int N, class T, class Address>
INLINE V<Complex<T>, N> gather(const Complex<T>* base, int count, Address address) {
  return {by_lane<T, N>(count, [&](int lane) { return base[address(lane)].real; }),
          by_lane<T, N>(count, [&](int lane) { return base[address(lane)].imag; })};
}

template <class X, class Picks>
INLINE Complex<X> shuffled(Complex<X> z, Complex<X> w, Picks picks) {
  return {shuffled(z.real, w.real, picks), shuffled(z.imag, w.imag, picks)};
}

template <class T, class X>
INLINE void store(Complex<T>* to, Complex<X> z, int count) {
  if constexpr (lanes<X> == 1)
    *to = z[0];
  else
    store_interleaved(&to->real, z.real, z.imag, count);
}

template <class T, class X, class Address>
INLINE void scatter(Complex<T>* base, Complex<X> z, int count, Address address) {
  EACH_LANE(count) base[address(lane)] = z[lane];
}
