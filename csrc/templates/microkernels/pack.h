// Packs blocks of B into the panels that micro-kernels read.
#pragma once

#include "../transpose.h"
#include "microkernel.h"

// For a B whose rows run along n: each row is dealt out to the panels.
template <int Nr>
INLINE void pack_by_copying(Reader& b, Range columns, Range k_range, Word* stage, Word* panels) {
  constexpr i64 kRowsAtOnce = 8;
  const i64 panel_words = k_range.count * Nr;
  b.select(columns.first, columns.count);
  for (i64 first = 0; first < k_range.count; first += kRowsAtOnce) {
    const i64 count = min(kRowsAtOnce, k_range.count - first);
    const Block block = b.rows(k_range.first + first, count, stage);
    each_vector(columns.count, [&](i64 column, auto used) {
      Word* to = panels + column / Nr * panel_words + first * Nr + column % Nr;
      for (i64 row = 0; row < count; ++row) {
        if (column % kLine == 0) __builtin_prefetch(block.from(row + kRowsAtOnce, column).data);
        put(to + row * Nr, load<kLanes>(block.from(row, column).data, used));
      }
    });
  }
}

// For a B whose rows run along k: Nr of them are transposed into each panel.
template <int Nr>
INLINE void pack_by_transposing(Reader& b, Range columns, Range k_range, Word* stage, Word* panels) {
  b.select(k_range.first, k_range.count);
  for (i64 column = 0; column < columns.count; column += Nr) {
    const i64 count = min(Nr, columns.count - column);
    Word* to = panels + column * k_range.count;
    if (count % kLanes) fill_row(to, k_range.count * Nr, 0);  // what is left there may be subnormal, and so slow
    transpose(b.rows(columns.first + column, count, stage), count, k_range.count, to, Nr);
  }
}

// A `Microkernel::pack_b` for any B whose words go into the panels as they are.
template <int Nr>
void pack_panels(Reader& b, Range columns, Range k_range, Word* stage, Word* panels) {
  if (b.operand().k_in_rows)
    pack_by_copying<Nr>(b, columns, k_range, stage, panels);
  else
    pack_by_transposing<Nr>(b, columns, k_range, stage, panels);
}
