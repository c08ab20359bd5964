// What generated kernels are written in. It includes no headers, so that it parses in a few milliseconds.
//
// Every value is a vector of N lanes, and a scalar is the case N = 1. Lanes are float, double, int or long: 16-bit
// floats are held as float, narrow integers as int, and booleans as int masks of 0 or -1.
#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE(count) _Pragma("GCC unroll 1") for (int lane = 0; lane < (count); ++lane)

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned char u8;
typedef signed char i8;
struct boolean {
  u8 bits;
};
struct bfloat16 {
  unsigned short bits;
};
struct float16 {
  unsigned short bits;
};

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N>
using V = typename VectorOf<T, N>::type;
template <class T>
T without_qualifiers(T);
template <class X>
using Lane = decltype(without_qualifiers(X{}[0]));
template <class X>
constexpr int lanes = sizeof(X) / sizeof(Lane<X>);
template <class X>
using Mask = V<int, lanes<X>>;
template <class T>
constexpr bool is_float = T(0.5) != T(0);

// Whether X fills a whole x86 register, so that the instructions below apply.
#if defined(__AVX512F__)
template <class X>
constexpr bool in_register = sizeof(X) >= 16 && sizeof(X) <= 64;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
template <class X>
constexpr bool in_register = sizeof(X) == 16 || sizeof(X) == 32;
#else
template <class X>
constexpr bool in_register = false;
#endif
// Whether it also has AVX-512's instructions, such as those for exponents.
#if defined(__AVX512F__)
template <class X>
constexpr bool has_avx512 = in_register<X>;
#else
template <class X>
constexpr bool has_avx512 = false;
#endif
#define PACKED(name, operands, ...)      \
  if constexpr (sizeof(Lane<X>) == 4)    \
    asm(name "s " operands __VA_ARGS__); \
  else                                   \
    asm(name "d " operands __VA_ARGS__)

// Returns from the function with a NEON instruction's result, if X fills a register with floats. Elsewhere it is empty.
#if defined(__aarch64__)
#define RETURN_NEON(result, for_floats, for_doubles, ...) \
  if constexpr (sizeof(X) == 16 && is_float<Lane<X>>) {   \
    if constexpr (sizeof(Lane<X>) == 4)                   \
      asm(for_floats : "+w"(result) : __VA_ARGS__);       \
    else                                                  \
      asm(for_doubles : "+w"(result) : __VA_ARGS__);      \
    return result;                                        \
  }
#else
#define RETURN_NEON(...)
#endif

// Indices.

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 floordiv(i64 a, i64 b) {
  if (b == 0 || b == -1) return a * b;  // where `/` could trap
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
INLINE i64 mod(i64 a, i64 b) { return a - floordiv(a, b) * b; }
INLINE i64 unsigned_floordiv(u64 a, u64 b) { return a / b; }
INLINE i64 unsigned_mod(u64 a, u64 b) { return a % b; }

// Where a thread's part of a loop starts: at a multiple of `unit`.
INLINE i64 share(i64 length, i64 thread, i64 count, i64 unit) {
  return min(length, (length + unit - 1) / unit * thread / count * unit);
}

// Lanes.

template <class T, class X>
INLINE V<T, lanes<X>> cast(X x) {
  if constexpr (sizeof(T) == 8 && sizeof(X) == 16 && in_register<X> &&
                (__is_same(Lane<X>, int) || (__is_same(Lane<X>, float) && is_float<T>))) {
    V<T, 4> wide;  // compilers widen two lanes at a time
    if constexpr (is_float<Lane<X>>)
      asm("vcvtps2pd %1, %0" : "=x"(wide) : "x"(x));
    else if constexpr (is_float<T>)
      asm("vcvtdq2pd %1, %0" : "=x"(wide) : "x"(x));
    else
      asm("vpmovsxdq %1, %0" : "=x"(wide) : "x"(x));
    return wide;
  }
  if constexpr (sizeof(T) == 4 && !is_float<T> && sizeof(X) == 32 && sizeof(Lane<X>) == 8 && !is_float<Lane<X>> &&
                in_register<X>) {
    V<T, 4> narrow;  // compilers take five shuffles
    asm("vextractf128 $1, %1, %0; vshufps $0x88, %0, %x1, %0" : "=&x"(narrow) : "x"(x));
    return narrow;
  }
  return __builtin_convertvector(x, V<T, lanes<X>>);
}

template <class T, int N>
INLINE V<T, N> splat(T value) {
  return value - V<T, N>{};  // unlike adding, subtracting zero keeps -0.0
}

template <class T, int N>
INLINE V<T, N> ramp() {
  if constexpr (N == 1) return V<T, N>{0};
  if constexpr (N == 2) return V<T, N>{0, 1};
  if constexpr (N == 4) return V<T, N>{0, 1, 2, 3};
  if constexpr (N == 8) return V<T, N>{0, 1, 2, 3, 4, 5, 6, 7};
  if constexpr (N == 16) return V<T, N>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

template <class X>
INLINE X where(Mask<X> mask, X a, X b) {
  if constexpr (sizeof(Lane<X>) == 8)
    return cast<i64>(mask) < 0 ? a : b;
  else
    return mask < 0 ? a : b;
}

// 1 or 0, for a comparison of lanes as wide as T.
template <class T, class M>
INLINE V<T, lanes<M>> indicator(M mask) {
  return (V<T, lanes<M>>)(mask & (M)splat<T, lanes<M>>(1));
}

template <int N>
INLINE V<int, N> first_lanes(int count) {
  return ramp<int, N>() < count;
}

// Of a comparison's result.
template <class M>
INLINE bool any_lane(M mask) {
  if constexpr (in_register<M> && sizeof(M) <= 32) {
    int signs;
    asm("vmovmskps %1, %0" : "=r"(signs) : "x"(mask));
    return signs;
  } else if constexpr (in_register<M>) {
    unsigned short signs;
    asm("vpmovd2m %1, %0" : "=k"(signs) : "v"(mask));
    return signs;
  } else if constexpr (lanes<M> == 1) {
    return mask[0];
  } else {
    V<Lane<M>, lanes<M> / 2> halves[2];
    __builtin_memcpy(halves, &mask, sizeof mask);
    return any_lane(halves[0] | halves[1]);
  }
}

template <class T, int N, class Function>
INLINE V<T, N> by_lane(int count, Function function) {
  if (count == N) {
    if constexpr (N == 1) return V<T, N>{T(function(0))};
    if constexpr (N == 4) return V<T, N>{T(function(0)), T(function(1)), T(function(2)), T(function(3))};
    if constexpr (N == 8)
      return V<T, N>{T(function(0)), T(function(1)), T(function(2)), T(function(3)),
                     T(function(4)), T(function(5)), T(function(6)), T(function(7))};
    if constexpr (N == 16)
      return V<T, N>{T(function(0)),  T(function(1)),  T(function(2)),  T(function(3)),
                     T(function(4)),  T(function(5)),  T(function(6)),  T(function(7)),
                     T(function(8)),  T(function(9)),  T(function(10)), T(function(11)),
                     T(function(12)), T(function(13)), T(function(14)), T(function(15))};
  }
  V<T, N> result{};
  EACH_LANE(count) result[lane] = function(lane);
  return result;
}

// Memory. `count` is the number of lanes in use; the others are never touched, and load as zero.

// Whether X has 16-bit elements for a whole register of AVX-512, which can mask those too.
template <class X>
constexpr bool masks_halves = sizeof(Lane<X>) == 2 && lanes<X> == 16 && in_register<Mask<X>>;

template <class X>
INLINE X load_bits(const void* from, int count) {
  X x{};
  if (count == lanes<X>) {
    __builtin_memcpy(&x, from, sizeof x);
  } else if constexpr (in_register<X> && sizeof(Lane<X>) >= 4) {
    constexpr int words = sizeof(X) / 4;
    count *= words / lanes<X>;
    if constexpr (words == 16)
      asm("vmovups %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const X*)from), "Yk"((unsigned short)((1 << count) - 1)));
    else
      asm("vmaskmovps %1, %2, %0" : "=x"(x) : "m"(*(const X*)from), "x"(first_lanes<words>(count)));
  } else if constexpr (masks_halves<X>) {
    asm("vmovdqu16 %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const X*)from), "Yk"((unsigned short)((1 << count) - 1)));
  } else {
    x = by_lane<Lane<X>, lanes<X>>(count, [&](int lane) { return ((const Lane<X>*)from)[lane]; });
  }
  return x;
}

// Fewer than all lanes, half by half. AVX2's masked store is slower than this on AMD.
template <class X>
INLINE void store_first(Lane<X>* to, X x, int count) {
  if constexpr (constexpr int half = lanes<X> / 2; half > 0) {
    V<Lane<X>, half> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    auto rest = halves[0];
    if (count & half) __builtin_memcpy(to, &rest, sizeof rest), to += half, rest = halves[1];
    store_first(to, rest, count);
  }
}

template <class X>
INLINE void store_bits(void* to, X x, int count) {
  if (count == lanes<X>) {
    __builtin_memcpy(to, &x, sizeof x);
  } else if constexpr (in_register<X> && sizeof(X) == 64) {
    count *= 16 / lanes<X>;
    asm("vmovups %1, %0%{%2%}" : "+m"(*(X*)to) : "v"(x), "Yk"((unsigned short)((1 << count) - 1)));
  } else if constexpr (masks_halves<X>) {
    asm("vmovdqu16 %1, %0%{%2%}" : "+m"(*(X*)to) : "v"(x), "Yk"((unsigned short)((1 << count) - 1)));
  } else if (__builtin_constant_p(count)) {
    __builtin_memcpy(to, &x, count * sizeof x[0]);
  } else {
    store_first((Lane<X>*)to, x, count);
  }
}

// From narrow integers to int, which compilers tend to do one lane at a time.
template <class X>
INLINE Mask<X> widen(X x) {
  if constexpr (in_register<Mask<X>>) {
    V<Lane<X>, (sizeof(X) > 16 ? 32 : 16) / sizeof(Lane<X>)> padded;
    if constexpr (sizeof(X) == 4)
      padded = (decltype(padded))V<int, 4>{(int)x};
    else if constexpr (sizeof(X) == 8)
      padded = (decltype(padded))V<i64, 2>{(i64)x};
    else
      padded = x;
    Mask<X> wide;
    constexpr bool is_signed = Lane<X>(-1) < 0;
    if constexpr (sizeof(Lane<X>) == 1 && is_signed) asm("vpmovsxbd %1, %0" : "=v"(wide) : "v"(padded));
    if constexpr (sizeof(Lane<X>) == 1 && !is_signed) asm("vpmovzxbd %1, %0" : "=v"(wide) : "v"(padded));
    if constexpr (sizeof(Lane<X>) == 2 && is_signed) asm("vpmovsxwd %1, %0" : "=v"(wide) : "v"(padded));
    if constexpr (sizeof(Lane<X>) == 2 && !is_signed) asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(padded));
    return wide;
  } else {
    return cast<int>(x);
  }
}

// The low bits of each lane, as a T. For bytes, compilers do that one lane at a time unless they have AVX-512.
template <class T, class X>
INLINE V<T, lanes<X>> low_bits(X x) {
#if !defined(__AVX512F__)
  if constexpr (sizeof(T) == 1 && sizeof(X) == 32 && sizeof(Lane<X>) == 4 && in_register<X>) {
    V<i64, 2> bytes;
    asm("vpshufb %2, %1, %t0; vpermd %t0, %3, %t0"
        : "=&x"(bytes)
        : "x"(x), "xm"(splat<int, 8>(0x0c080400)), "x"(V<int, 8>{0, 4}));
    return (V<T, 8>)bytes[0];
  }
  if constexpr (sizeof(T) == 1 && sizeof(X) == 16 && sizeof(Lane<X>) == 4 && in_register<X>) {
    V<int, 4> bytes;
    asm("vpshufb %2, %1, %0" : "=x"(bytes) : "x"(x), "xm"(splat<int, 4>(0x0c080400)));
    return (V<T, 4>)bytes[0];
  }
#endif
  return cast<T>(x);
}

// The upper 16 bits of each lane.
template <class X>
INLINE V<unsigned short, lanes<X>> high_halves(X x) {
#if !defined(__AVX512F__)
  if constexpr (sizeof(X) == 32 && in_register<X>) {
    V<unsigned short, 8> halves;
    asm("vpshufb %2, %1, %t0; vpermq $8, %t0, %t0" : "=x"(halves) : "x"(x), "xm"(splat<i64, 4>(0x0f0e0b0a07060302)));
    return halves;
  }
#endif
  return cast<unsigned short>((V<unsigned, lanes<X>>)x >> 16);
}

template <class X>
INLINE V<float, lanes<X>> from_half(X bits) {
  using Float = V<float, lanes<X>>;
  if constexpr (in_register<Float>) {
    Float wide;
    if constexpr (sizeof(X) == 8)
      asm("vcvtph2ps %1, %0" : "=x"(wide) : "x"(V<i64, 2>{(i64)bits}));
    else
      asm("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(bits));
    return wide;
  }
  Mask<X> word = widen(bits), magnitude = (word & 0x7fff) << 13;
  // A subnormal half is a normal float. No step on the way may be subnormal, or flush-denormal mode would zero it.
  Mask<X> subnormal = (Mask<X>)(cast<float>(word & 0x3ff) * 0x1p-24f);
  Mask<X> finite = magnitude < 0x00800000 ? subnormal : magnitude + 0x38000000;
  return (Float)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (word & 0x8000) << 16);
}

// Rounds to float16, and gives its bits.
template <class X>
INLINE V<unsigned short, lanes<X>> to_half(X x) {
  if constexpr (in_register<X>) {
    V<i64, (sizeof(X) < 64 ? 2 : 4)> bits;
    asm("vcvtps2ph $0, %1, %0" : "=v"(bits) : "v"(x));
    if constexpr (sizeof(X) == 16)
      return (V<unsigned short, 4>)bits[0];
    else
      return (V<unsigned short, lanes<X>>)bits;
  }
  Mask<X> word = (Mask<X>)x, magnitude = word & 0x7fffffff;
  Mask<X> normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Mask<X> tiny = (Mask<X>)((X)magnitude + 0.5f) - 0x3f000000;  // the addition does the rounding
  Mask<X> bits = magnitude < 0x38800000 ? tiny : magnitude < 0x477ff000 ? normal : splat<int, lanes<X>>(0x7c00);
  return cast<unsigned short>((x != x ? splat<int, lanes<X>>(0x7e00) : bits) | (word >> 16 & 0x8000));
}

// Leaves the nearest bfloat16 in the upper half of each lane.
template <class X>
INLINE X round_upper_half(X x) {
  V<unsigned, lanes<X>> word = (V<unsigned, lanes<X>>)x;
  return (X)(x != x ? splat<unsigned, lanes<X>>(0x7fc00000) : word + 0x7fff + (word >> 16 & 1));
}

// How each element type lies in memory (`Bits`), and how it gets into lanes and out again.
template <class T>
struct Format {
  using Bits = T;
  template <class X>
  INLINE auto decode(X x) {
    if constexpr (sizeof(T) < 4)
      return widen(x);
    else
      return x;
  }
  template <class X>
  INLINE auto encode(X x) {
    return low_bits<T>(x);
  }
};
#define FORMAT(T, Stored, decoded, encoded) \
  template <>                               \
  struct Format<T> {                        \
    using Bits = Stored;                    \
    template <class X>                      \
    INLINE auto decode(X x) {               \
      return decoded;                       \
    }                                       \
    template <class X>                      \
    INLINE auto encode(X x) {               \
      return low_bits<Stored>(encoded);     \
    }                                       \
  };
FORMAT(boolean, u8, widen(x) > 0, x & 1)
FORMAT(bfloat16, unsigned short, (V<float, lanes<X>>)(widen(x) << 16), high_halves(x))
FORMAT(float16, unsigned short, from_half(x), to_half(x))
template <class T>
using Bits = typename Format<T>::Bits;

template <int N, class T>
INLINE auto load(const T* from, int count) {
  return Format<T>::decode(load_bits<V<Bits<T>, N>>(from, count));
}

template <int N, class T, class Address>
INLINE auto gather(const T* base, int count, Address address) {
  return Format<T>::decode(by_lane<Bits<T>, N>(count, [&](int lane) { return ((const Bits<T>*)base)[address(lane)]; }));
}

template <class T, class X>
INLINE void store(T* to, X x, int count) {
  store_bits(to, Format<T>::encode(x), count);
}

template <class T, class X, class Address>
INLINE void scatter(T* base, X x, int count, Address address) {
  auto bits = Format<T>::encode(x);
  EACH_LANE(count)((Bits<T>*)base)[address(lane)] = bits[lane];
}

INLINE void prefetch_ahead(const void* place) { __builtin_prefetch((const char*)place + 1536); }

// Rounds or wraps a computed value to what the element type can hold.
template <class T, class X>
INLINE X narrowed(X x) {
  if constexpr (__is_same(T, bfloat16))
    return (X)((V<unsigned, lanes<X>>)round_upper_half(x) & 0xffff0000);
  else if constexpr (__is_same(T, float16))
    return from_half(to_half(x));
  else if constexpr (__is_same(T, u8))
    return x & 0xff;
  else
    return x << (32 - 8 * sizeof(T)) >> (32 - 8 * sizeof(T));
}

// Checks. A kernel never traps: it raises a flag and carries on with a harmless value.

template <class M>
INLINE void flag_if(M bad, int count, i64* fault) {
  if (__builtin_expect(any_lane(bad & first_lanes<lanes<M>>(count)), 0)) *fault = 1;
}

template <class X>
INLINE X bounds_check(X index, X size, int count, i64* fault) {
  Mask<X> bad = cast<int>((index < 0) | (index >= size));
  flag_if(bad, count, fault);
  return where(bad, X{}, index);
}

template <class X>
INLINE X quotient(X a, X b, int count, i64* fault) {
  flag_if(cast<int>(b == 0), count, fault);
  return b == -1 ? -a : a / ((b == 0) | (b == -1) ? X{} + 1 : b);
}

template <class X>
INLINE X integer_remainder(X a, X b, int count, i64* fault) {
  return a - quotient(a, b, count, fault) * b;
}

// Arithmetic.

template <class X>
INLINE X accumulate(X total, X a, X b) {
  if constexpr (in_register<X> && is_float<Lane<X>>) {
    PACKED("vfmadd231p", "%2, %1, %0", : "+v"(total) : "v"(a), "v"(b));
    return total;
  } else {
    RETURN_NEON(total, "fmla %0.4s, %1.4s, %2.4s", "fmla %0.2d, %1.2d, %2.2d", "w"(a), "w"(b))
    return a * b + total;
  }
}

template <class X>
INLINE X fma(X a, X b, X c) {
  if constexpr (in_register<X> && is_float<Lane<X>>) {
    PACKED("vfmadd213p", "%2, %1, %0", : "+v"(a) : "v"(b), "vm"(c));
    return a;
  } else {
    return accumulate(c, a, b);
  }
}

// Moves `low` into `high`, and leaves in `low` what rounding lost (Kahan's compensation).
template <class X>
INLINE void carry(X& high, X& low) {
  const X sum = high + low, lost = (high - sum) + low;
  high = sum, low = lost - lost == 0 ? lost : X{};
}

// These two keep a NaN in `x`. The bound must not be one.
template <class X>
INLINE X at_least(X x, X low) {
  if constexpr (in_register<X> && is_float<Lane<X>>) {
    PACKED("vmaxp", "%1, %2, %0", : "=v"(x) : "vm"(x), "v"(low));
    return x;
  } else {
    return x < low ? low : x;
  }
}

template <class X>
INLINE X at_most(X x, X high) {
  if constexpr (in_register<X> && is_float<Lane<X>>) {
    PACKED("vminp", "%1, %2, %0", : "=v"(x) : "vm"(x), "v"(high));
    return x;
  } else {
    return x > high ? high : x;
  }
}

template <class X>
INLINE X maximum(X a, X b) {
  return b != b ? b : at_least(a, b);
}

template <class X>
INLINE X minimum(X a, X b) {
  return b != b ? b : at_most(a, b);
}

template <class X>
INLINE X copysign(X magnitude, X sign) {
  using Integers = decltype(sign < sign);
  Integers sign_bit = (Integers)-X{};
  return (X)(((Integers)magnitude & ~sign_bit) | ((Integers)sign & sign_bit));
}

template <class X>
INLINE X abs(X x) {
  if constexpr (is_float<Lane<X>>)
    return copysign(x, X{});
  else
    return x < 0 ? -x : x;
}

template <int Width, class X>
INLINE X shift_left(X x, X by) {
  return (by < 0) | (by >= Width) ? X{} : x << (by & (Width - 1));
}

template <int Width, class X>
INLINE X shift_right(X x, X by) {
  return x >> ((by < 0) | (by >= Width) ? X{} + int(8 * sizeof(Lane<X>) - 1) : by);
}

template <class X, class Combine>
INLINE V<Lane<X>, 1> across_lanes(X x, Combine combine) {
  if constexpr (lanes<X> == 1) {
    return x;
  } else {
    V<Lane<X>, lanes<X> / 2> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return across_lanes(combine(halves[0], halves[1]), combine);
  }
}

// Functions from the C library, one lane at a time.
#define LIBM(name, builtin)                                       \
  template <class X, class... More>                               \
  INLINE X name(X x, More... more) {                              \
    EACH_LANE(lanes<X>) {                                         \
      if constexpr (sizeof(Lane<X>) == 4)                         \
        x[lane] = __builtin_##builtin##f(x[lane], more[lane]...); \
      else                                                        \
        x[lane] = __builtin_##builtin(x[lane], more[lane]...);    \
    }                                                             \
    return x;                                                     \
  }

// Functions that x86 and Arm have an instruction for.
#define INSTRUCTION(name, builtin, neon, instruction, wide_instruction, operands) \
  LIBM(libm_##name, builtin)                                                      \
  template <class X>                                                              \
  INLINE X name(X x) {                                                            \
    if constexpr (!in_register<X>) {                                              \
      RETURN_NEON(x, neon " %0.4s, %0.4s", neon " %0.2d, %0.2d")                  \
      return libm_##name(x);                                                      \
    } else if constexpr (sizeof(X) == 64) {                                       \
      PACKED(wide_instruction, operands, : "=v"(x) : "v"(x));                     \
    } else {                                                                      \
      PACKED(instruction, operands, : "=x"(x) : "x"(x));                          \
    }                                                                             \
    return x;                                                                     \
  }
INSTRUCTION(divider_sqrt, sqrt, "fsqrt", "vsqrtp", "vsqrtp", "%1, %0")
INSTRUCTION(round, nearbyint, "frintn", "vroundp", "vrndscalep", "$8, %1, %0")
INSTRUCTION(floor, floor, "frintm", "vroundp", "vrndscalep", "$9, %1, %0")
INSTRUCTION(ceil, ceil, "frintp", "vroundp", "vrndscalep", "$10, %1, %0")
INSTRUCTION(trunc, trunc, "frintz", "vroundp", "vrndscalep", "$11, %1, %0")

// The divider takes twice as long over eight doubles as Goldschmidt's iteration does. That result stands if its
// residual shows it to be correctly rounded (Tuckerman's test), which zeros, infinities and NaNs fail.
template <class X>
INLINE X sqrt(X x) {
  if constexpr (has_avx512<X> && sizeof(Lane<X>) == 8 && lanes<X> == 8) {
    X inverse;
    asm("vrsqrt14pd %1, %0" : "=v"(inverse) : "v"(x));
    X root = x * inverse, half = inverse * -0.5;
    const X error = fma(root, half, splat<double, 8>(0.5));
    const X step = fma(error * 1.5, error, error);  // of third order, so 14 bits become 41
    root = fma(root, step, root), half = fma(half, step, half);
    root = fma(fma(root, root, -x), half, root);
    const X residual = abs(fma(root, root, -x)), limit = root * (root - (X)((V<i64, 8>)root - 1));
    u8 is_doubtful;
    asm("vcmpnlt_uqpd %2, %1, %0" : "=k"(is_doubtful) : "v"(residual), "v"(limit));
    if (!is_doubtful) return root;
  }
  return divider_sqrt(x);
}
