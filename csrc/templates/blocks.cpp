#include "blocks.h"

namespace {

using Words = V<int, kLanes>;

INLINE Vector add_pairs(Vector total, Words a, Words b) {
#if defined(__AVX512F__)  // Only hosts that have the instruction are asked for pairs.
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
  return accumulate(total, b, spread(a));
#endif
}

// The steps in depth are constants where they can be: on a core that is shared, every instruction counts.
template <int Rows, int Vectors, bool Pairs, int Unroll, class LeftStep, class RightStep>
INLINE void multiply_tile(const float* left, i64 left_stride, LeftStep left_step, const float* right,
                          RightStep right_step, i64 depth, float* to, i64 to_stride, Update update,
                          const char* const* wish = nullptr, const char* const* last_wish = nullptr) {
  // These rows trade loads for instructions. Their pointers move, where the others share an index.
  constexpr int direct_rows = kLanes < 16 || Pairs || Unroll == 1 ? 0 : Vectors == 1 ? Rows : Rows / 3;
  Vector sums[Rows][Vectors];
  const float* rows[Rows];
  UNROLLED for (int row = 0; row < Rows; ++row) {
    rows[row] = left + row * left_stride;
    asm("" : "+r"(rows[row]));  // a register for each, and not a sum to work out each time
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[row][v] = Vector{};
  }
  auto step = [&](i64 at, int turn) __attribute__((always_inline)) {
    const float* panel = right + turn * right_step;
    at += turn * left_step;
    Vector b[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) b[v] = get(panel + v * kLanes);
    UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) {
      if constexpr (Pairs)
        sums[row][v] = add_pairs(sums[row][v], splat<int, kLanes>(((const int*)rows[row])[at]), (Words)b[v]);
      else if (row < direct_rows)
        sums[row][v] = add_from_memory(sums[row][v], b[v], rows[row][turn * left_step]);
      else
        sums[row][v] = accumulate(sums[row][v], b[v], spread(rows[row][at]));
    }
  };
  i64 at = 0;
  auto advance = [&](int steps) __attribute__((always_inline)) {
    depth -= steps, at += steps * left_step, right += steps * right_step;
    UNROLLED for (int row = 0; row < direct_rows; ++row) asm("" : "+r"(rows[row] += steps * left_step));
  };
  for (; depth >= Unroll; advance(Unroll)) {
    asm("" : "+r"(at));
    UNROLLED for (int turn = 0; turn < Unroll; ++turn) {
      if (turn % 2 == 0 && wish < last_wish) __builtin_prefetch(*wish++, 0, 2);
      step(at, turn);
    }
  }
  for (; Unroll > 1 && depth > 0; advance(1)) step(at, 0);
  while (wish < last_wish) __builtin_prefetch(*wish++, 0, 2);
  UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) {
    float* place = to + row * to_stride + v * kLanes;
    put(place, update == kAdd ? get(place) + sums[row][v] : sums[row][v]);
  }
}

template <int Rows, int Vectors, bool Pairs>
void packed_tile(const float* left, i64 left_stride, const float* panel, i64 depth, float* to, i64 to_stride,
                 Update update, const Wishes& wishes) {
  multiply_tile<Rows, Vectors, Pairs, 4>(left, left_stride, Constant<1>{}, panel, Constant<kPanel>{}, depth, to,
                                         to_stride, update, wishes.lines, wishes.lines + wishes.count);
}

}  // namespace

Tile find_tile(i64 rows, i64 columns, bool pairs) {
  Tile tile;
  with_constant<kTileRows>(rows, [&](auto tile_rows) {
    with_constant<kTileVectors>(ceildiv(columns, kLanes), [&](auto vectors) {
      tile = pairs ? packed_tile<tile_rows, vectors, true> : packed_tile<tile_rows, vectors, false>;
    });
  });
  return tile;
}

void multiply(Block left, Block right, i64 rows, i64 columns, i64 depth, float* to, i64 to_stride, Update update) {
  for (i64 column = 0; column < columns; column += kPanel)
    for (i64 row = 0; row < rows; row += kTileRows)
      with_constant<kTileRows>(rows - row, [&](auto tile_rows) {
        with_constant<kTileVectors>(ceildiv(columns - column, kLanes), [&](auto vectors) {
          multiply_tile<tile_rows, vectors, false, 1>(left.from(row, 0).data, left.stride, left.step,
                                                      right.data + column, right.stride, depth,
                                                      to + row * to_stride + column, to_stride, update);
        });
      });
}
