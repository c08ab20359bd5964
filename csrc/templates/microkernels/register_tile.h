// The loop of a micro-kernel, for any instruction that multiplies a broadcast word of A by a vector of B.
//
// An `Instruction` is a struct with
//   Accumulator                 the type of a lane of the result: float or int
//   multiply_add(total, b, a)   `total` plus the products, in each lane, of the word in `b` and the word `a`
// If the instruction can broadcast from memory, it may also have
//   memory_rows(rows, vectors)  how many rows of such a tile should do that
//   multiply_add_from_memory    the form that they use
#pragma once

#include "microkernel.h"

using IntVector = V<int, kLanes>;

INLINE IntVector broadcast_bits(const Word& word) { return splat<int, kLanes>(reinterpret_cast<const int&>(word)); }

// Multiply-add in float32, fused where the instruction set can.
struct Float32Fma {
  using Accumulator = float;
  INLINE Vector multiply_add(Vector total, Vector b, const Word& a) { return accumulate(total, b, broadcast(a)); }
};

template <class Instruction, int Rows, int Vectors>
constexpr int memory_rows_of() {
  if constexpr (requires { Instruction::memory_rows(Rows, Vectors); })
    return Instruction::memory_rows(Rows, Vectors);
  else
    return 0;
}

// The steps along k are constants where they can be: on a core that is shared, every instruction counts.
template <class Instruction, int Rows, int Vectors, int Unroll, class AStep, class BStep>
INLINE void register_tile(const Word* a, i64 a_stride, AStep a_step, const Word* b, BStep b_step, i64 k, Word* to,
                          i64 to_stride, Update update, const char* const* prefetch = nullptr,
                          const char* const* last_prefetch = nullptr) {
  using Accumulator = typename Instruction::Accumulator;
  // These rows trade loads for instructions. Their pointers move, where the others share an index.
  constexpr int memory_rows = Unroll == 1 ? 0 : memory_rows_of<Instruction, Rows, Vectors>();
  V<Accumulator, kLanes> acc[Rows][Vectors];
  const Word* rows[Rows];
  UNROLLED for (int row = 0; row < Rows; ++row) {
    rows[row] = a + row * a_stride;
    asm("" : "+r"(rows[row]));  // a register for each, and not a sum to work out each time
    UNROLLED for (int v = 0; v < Vectors; ++v) acc[row][v] = V<Accumulator, kLanes>{};
  }
  auto step = [&](i64 at, int turn) __attribute__((always_inline)) {
    const Word* panel = b + turn * b_step;
    at += turn * a_step;
    Vector b_row[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) b_row[v] = get(panel + v * kLanes);
    UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) {
      if constexpr (memory_rows == 0)
        acc[row][v] = Instruction::multiply_add(acc[row][v], b_row[v], rows[row][at]);
      else if (row < memory_rows)
        acc[row][v] = Instruction::multiply_add_from_memory(acc[row][v], b_row[v], rows[row][turn * a_step]);
      else
        acc[row][v] = Instruction::multiply_add(acc[row][v], b_row[v], rows[row][at]);
    }
  };
  i64 at = 0;
  auto advance = [&](int steps) __attribute__((always_inline)) {
    k -= steps;
    at += steps * a_step;
    b += steps * b_step;
    UNROLLED for (int row = 0; row < memory_rows; ++row) asm("" : "+r"(rows[row] += steps * a_step));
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
    Accumulator* place = reinterpret_cast<Accumulator*>(to + row * to_stride + v * kLanes);
    store(place, update == kAccumulate ? load<kLanes>(place, kLanes) + acc[row][v] : acc[row][v], kLanes);
  }
}

template <class Instruction, int Rows, int Vectors, int Nr>
void packed_tile(const Word* a, i64 a_stride, const Word* panel, i64 k, Word* to, i64 to_stride, Update update,
                 const PrefetchList& prefetches, Grouping) {
  register_tile<Instruction, Rows, Vectors, 4>(a, a_stride, Constant<1>{}, panel, Constant<Nr>{}, k, to, to_stride,
                                               update, prefetches.lines, prefetches.lines + prefetches.count);
}

// A `Microkernel::kernel_for`, with a kernel for every tile of up to Mr x Nr.
template <class Instruction, int Mr, int Nr>
TileKernel register_tiles(i64 rows, i64 columns) {
  TileKernel kernel;
  with_constant<Mr>(rows, [&](auto tile_rows) {
    with_constant<Nr / kLanes>(ceildiv(columns, kLanes),
                               [&](auto vectors) { kernel = packed_tile<Instruction, tile_rows, vectors, Nr>; });
  });
  return kernel;
}

// A `SmallGemm` in tiles of up to Mr x Nr.
template <class Instruction, int Mr, int Nr>
void unpacked_tiles(Block a, Block b, i64 rows, i64 columns, i64 k, Word* to, i64 to_stride, Update update) {
  for (i64 column = 0; column < columns; column += Nr)
    for (i64 row = 0; row < rows; row += Mr)
      with_constant<Mr>(rows - row, [&](auto tile_rows) {
        with_constant<Nr / kLanes>(ceildiv(columns - column, kLanes), [&](auto vectors) {
          register_tile<Instruction, tile_rows, vectors, 1>(a.from(row, 0).data, a.stride, a.step, b.data + column,
                                                            b.stride, k, to + row * to_stride + column, to_stride,
                                                            update);
        });
      });
}
