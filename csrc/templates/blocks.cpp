#include "blocks.h"

namespace {

using Words = V<int, kLanes>;

INLINE Vector dot_bf16(Vector total, Words a, Words b) {
#if defined(__AVX512F__)  // Only hosts that have the instruction are asked for bf16 dot products.
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
#else
  return total + (Vector)(a & -65536) * (Vector)(b & -65536) + (Vector)(a << 16) * (Vector)(b << 16);
#endif
}

// One instruction for the load, the broadcast and the multiplication, unless the address has an index.
INLINE Vector add_from_memory(Vector total, Vector b, const float& a) {
#if defined(__AVX512F__)
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(total) : "v"(b), "m"(a));
  return total;
#else
  return accumulate(total, b, broadcast(a));
#endif
}

// The steps along k are constants where they can be: on a core that is shared, every instruction counts.
template <int Rows, int Vectors, bool Bf16Dot, int Unroll, class AStep, class BStep>
INLINE void register_tile(const float* a, i64 a_stride, AStep a_step, const float* b, BStep b_step, i64 k, float* to,
                          i64 to_stride, Update update, const char* const* prefetch = nullptr,
                          const char* const* last_prefetch = nullptr) {
  // These rows trade loads for instructions. Their pointers move, where the others share an index.
  constexpr int direct_rows = kLanes < 16 || Bf16Dot || Unroll == 1 ? 0 : Vectors == 1 ? Rows : Rows / 3;
  Vector acc[Rows][Vectors];
  const float* rows[Rows];
  UNROLLED for (int row = 0; row < Rows; ++row) {
    rows[row] = a + row * a_stride;
    asm("" : "+r"(rows[row]));  // a register for each, and not a sum to work out each time
    UNROLLED for (int v = 0; v < Vectors; ++v) acc[row][v] = Vector{};
  }
  auto step = [&](i64 at, int turn) __attribute__((always_inline)) {
    const float* panel = b + turn * b_step;
    at += turn * a_step;
    Vector b_row[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) b_row[v] = get(panel + v * kLanes);
    UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) {
      if constexpr (Bf16Dot)
        acc[row][v] = dot_bf16(acc[row][v], splat<int, kLanes>(((const int*)rows[row])[at]), (Words)b_row[v]);
      else if (row < direct_rows)
        acc[row][v] = add_from_memory(acc[row][v], b_row[v], rows[row][turn * a_step]);
      else
        acc[row][v] = accumulate(acc[row][v], b_row[v], broadcast(rows[row][at]));
    }
  };
  i64 at = 0;
  auto advance = [&](int steps) __attribute__((always_inline)) {
    k -= steps, at += steps * a_step, b += steps * b_step;
    UNROLLED for (int row = 0; row < direct_rows; ++row) asm("" : "+r"(rows[row] += steps * a_step));
  };
  for (; k >= Unroll; advance(Unroll)) {
    asm("" : "+r"(at));
    UNROLLED for (int turn = 0; turn < Unroll; ++turn) {
      if (turn % 2 == 0 && prefetch < last_prefetch) __builtin_prefetch(*prefetch++, 0, 2);
      step(at, turn);
    }
  }
  for (; Unroll > 1 && k > 0; advance(1)) step(at, 0);
  while (prefetch < last_prefetch) __builtin_prefetch(*prefetch++, 0, 2);
  UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) {
    float* place = to + row * to_stride + v * kLanes;
    put(place, update == kAccumulate ? get(place) + acc[row][v] : acc[row][v]);
  }
}

template <int Rows, int Vectors, bool Bf16Dot>
void packed_microkernel(const float* a, i64 a_stride, const float* panel, i64 k, float* to, i64 to_stride,
                        Update update, const PrefetchList& prefetches) {
  register_tile<Rows, Vectors, Bf16Dot, 4>(a, a_stride, Constant<1>{}, panel, Constant<kNr>{}, k, to, to_stride, update,
                                           prefetches.lines, prefetches.lines + prefetches.count);
}

}  // namespace

Microkernel find_microkernel(i64 rows, i64 columns, bool bf16_dot) {
  Microkernel tile;
  with_constant<kMr>(rows, [&](auto tile_rows) {
    with_constant<kNrVectors>(ceildiv(columns, kLanes), [&](auto vectors) {
      tile = bf16_dot ? packed_microkernel<tile_rows, vectors, true> : packed_microkernel<tile_rows, vectors, false>;
    });
  });
  return tile;
}

void multiply(Block a, Block b, i64 rows, i64 columns, i64 k, float* to, i64 to_stride, Update update) {
  for (i64 column = 0; column < columns; column += kNr)
    for (i64 row = 0; row < rows; row += kMr)
      with_constant<kMr>(rows - row, [&](auto tile_rows) {
        with_constant<kNrVectors>(ceildiv(columns - column, kLanes), [&](auto vectors) {
          register_tile<tile_rows, vectors, false, 1>(a.from(row, 0).data, a.stride, a.step, b.data + column, b.stride,
                                                      k, to + row * to_stride + column, to_stride, update);
        });
      });
}
