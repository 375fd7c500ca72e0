// Transposing in registers. It moves bits, so only the size of an element matters.
#pragma once

#include <algorithm>
#include <utility>

#include "vectors.h"

namespace dlprof {

template <typename Word>
struct Square {
  static constexpr int kSide = std::min<int>(kLanes, sizeof(Floats) / sizeof(Word));
  typedef Word Line __attribute__((vector_size(kSide * sizeof(Word))));

  template <size_t... Lanes>
  static DLPROF_INLINE void zip(Line a, Line b, Line* to, std::index_sequence<Lanes...>) {
    to[0] = Line{(Lanes % 2 ? b : a)[Lanes / 2]...};
    to[1] = Line{(Lanes % 2 ? b : a)[(kSide + Lanes) / 2]...};
  }

  static DLPROF_INLINE void transpose(const Word* from, int64_t down, Word* to, int64_t to_down) {
    Line lines[kSide], zipped[kSide];
    DLPROF_UNROLL for (int row = 0; row < kSide; ++row)
        std::memcpy(lines + row, from + row * down, sizeof(Line));
    DLPROF_UNROLL for (int done = 1; done < kSide; done *= 2) {
      DLPROF_UNROLL for (int row = 0; row < kSide / 2; ++row) zip(
          lines[row], lines[row + kSide / 2], zipped + 2 * row, std::make_index_sequence<kSide>());
      DLPROF_UNROLL for (int row = 0; row < kSide; ++row) lines[row] = zipped[row];
    }
    DLPROF_UNROLL for (int row = 0; row < kSide; ++row)
        std::memcpy(to + row * to_down, lines + row, sizeof(Line));
  }
};

// `from` has `rows` rows that lie `down` apart.
template <typename Word>
void transpose(const Word* from, int64_t down, int64_t rows, int64_t columns, Word* to,
               int64_t to_down) {
  constexpr int64_t kSide = Square<Word>::kSide;
  if (rows < kSide || columns < kSide) {
    for (int64_t column = 0; column < columns; ++column)
      for (int64_t row = 0; row < rows; ++row)
        to[column * to_down + row] = from[row * down + column];
    return;
  }
  // The last squares overlap those before them.
  for (int64_t row = 0; row < rows; row += kSide)
    for (int64_t column = 0; column < columns; column += kSide) {
      const int64_t top = std::min(row, rows - kSide), left = std::min(column, columns - kSide);
      Square<Word>::transpose(from + top * down + left, down, to + left * to_down + top, to_down);
    }
}

}  // namespace dlprof
