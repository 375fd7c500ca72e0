// Winograd's transforms for 3 x 3 filters (Lavin and Gray, 2016), on one vector of channels.
#pragma once

#include "vectors.h"

namespace dlprof {

template <int Rows, int Columns>
struct Matrix {
  static constexpr int kRows = Rows, kColumns = Columns;
  float at[Rows][Columns] = {};

  constexpr Matrix<Columns, Rows> transposed() const {
    Matrix<Columns, Rows> made;
    for (int row = 0; row < Rows; ++row)
      for (int column = 0; column < Columns; ++column) made.at[column][row] = at[row][column];
    return made;
  }
};

// Toom and Cook's construction: evaluate at the points and at infinity, then interpolate.
// With these points the rounding error stays close to that of a direct convolution.
constexpr double point(int tile, int index) {
  constexpr double kForTwo[] = {0, 1, -1}, kForFour[] = {0, 2 / 3., -2 / 3., 1.5, -1.5};
  return tile == 2 ? kForTwo[index] : kForFour[index];
}

template <int Tile, int Count>
constexpr Matrix<Tile + 2, Count> powers() {
  Matrix<Tile + 2, Count> made;
  for (int row = 0; row <= Tile; ++row) {
    double power = 1;
    for (int column = 0; column < Count; ++column, power *= point(Tile, row))
      made.at[row][column] = power;
  }
  made.at[Tile + 1][Count - 1] = 1;
  return made;
}

// Each row holds the coefficients of one of Lagrange's polynomials.
template <int Tile>
constexpr Matrix<Tile + 2, Tile + 2> interpolation() {
  Matrix<Tile + 2, Tile + 2> made;
  for (int row = 0; row < Tile + 2; ++row) {
    double terms[Tile + 2] = {1};
    for (int other = 0; other <= Tile; ++other) {
      if (other == row) continue;
      const double root = point(Tile, other), scale = row > Tile ? 1 : point(Tile, row) - root;
      for (int power = Tile + 1; power >= 0; --power)
        terms[power] = ((power ? terms[power - 1] : 0) - root * terms[power]) / scale;
    }
    for (int power = 0; power < Tile + 2; ++power)
      made.at[row][power] = terms[power] * terms[power] < 1e-18 ? 0 : terms[power];
  }
  return made;
}

template <int Tile>
struct Transforms {
  static constexpr auto kInputs = interpolation<Tile>();
  static constexpr auto kFilters = powers<Tile, 3>();
  static constexpr auto kFiltersBack = kFilters.transposed();
  static constexpr auto kOutputsBack = powers<Tile, Tile>();
  static constexpr auto kOutputs = kOutputsBack.transposed();
};

// Unrolled, so that the zeros and ones cost nothing.
template <const auto& M>
DLPROF_INLINE Floats row_times(int row, const Floats* values) {
  Floats total = all(-0.f);
  DLPROF_UNROLL for (int column = 0; column < M.kColumns; ++column) if (M.at[row][column]) total +=
      M.at[row][column] * values[column];
  return total;
}

// M X M', for the square X that `read(row, column)` gives. It ends in `write(row, column, value)`.
template <const auto& M, typename Read, typename Write>
DLPROF_INLINE void transform(Read read, Write write) {
  Floats half[M.kRows][M.kColumns];
  DLPROF_UNROLL for (int column = 0; column < M.kColumns; ++column) {
    Floats given[M.kColumns];
    DLPROF_UNROLL for (int row = 0; row < M.kColumns; ++row) given[row] = read(row, column);
    DLPROF_UNROLL for (int row = 0; row < M.kRows; ++row) half[row][column] =
        row_times<M>(row, given);
  }
  DLPROF_UNROLL for (int row = 0; row < M.kRows; ++row)
      DLPROF_UNROLL for (int column = 0; column < M.kRows; ++column)
          write(row, column, row_times<M>(column, half[row]));
}

}  // namespace dlprof
