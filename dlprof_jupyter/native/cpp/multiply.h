// A matrix product that copies only its right side, so that thin products do not pay for packing.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <vector>

#include "transpose.h"

namespace dlprof {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kPanel = kTileVectors * kLanes;

template <typename Number>
struct Strided {
  Number* data;
  int64_t down, across;

  Number& at(int64_t row, int64_t column) const { return data[row * down + column * across]; }
  Strided from(int64_t row, int64_t column) const { return {&at(row, column), down, across}; }
  Strided transposed() const { return {data, across, down}; }
  Strided<const Number> source() const { return {data, down, across}; }
};
using Source = Strided<const float>;
using Target = Strided<float>;

// What a tile is added to, if it has data, and how the sum is limited.
struct Ending {
  Source start{};
  const Limits* limits = nullptr;

  Ending from(int64_t row, int64_t column) const {
    return {start.data ? start.from(row, column) : start, limits};
  }
};

// Memory of this thread that outlasts the call, aligned for vectors.
template <int Purpose>
float* room_for(int64_t count) {
  thread_local std::vector<Floats> room;
  if (int64_t(room.size()) * kLanes < count) room.resize(parts_of(count, kLanes));
  return reinterpret_cast<float*>(room.data());
}

// Into panels of `depth` rows by `kPanel` columns, filled up with zeros.
inline void pack_panels(Source right, int64_t depth, int64_t columns, float* panels) {
  const int64_t whole = right.across == 1 ? columns / kPanel * kPanel : 0;
  for (int64_t row = 0; whole && row < depth; ++row)
    for (int64_t first = 0; first < whole; first += kPanel)
      std::memcpy(panels + first * depth + row * kPanel, &right.at(row, first), 4 * kPanel);
  for (int64_t first = whole; first < columns; first += kPanel) {
    float* panel = panels + first * depth;
    const int64_t width = std::min<int64_t>(kPanel, columns - first);
    if (width < kPanel) std::fill_n(panel, depth * kPanel, 0.f);
    if (right.down == 1 && std::min(width, depth) >= kLanes) {
      transpose(&right.at(0, first), right.across, width, depth, panel, kPanel);
      continue;
    }
    int64_t column = 0;
    for (; column + 4 <= width; column += 4) {
      using Four = float __attribute__((vector_size(16)));
      const Source part = right.from(0, first + column);
      for (int64_t row = 0; row < depth; ++row) {
        Four four{part.at(row, 0), part.at(row, 1), part.at(row, 2), part.at(row, 3)};
        std::memcpy(panel + row * kPanel + column, &four, sizeof four);
      }
    }
    for (; column < width; ++column)
      for (int64_t row = 0; row < depth; ++row)
        panel[row * kPanel + column] = right.at(row, first + column);
  }
}

template <int Rows, int Vectors>
void multiply_tile(Source left, const float* panel, int64_t depth, int64_t columns, Target result,
                   const Ending& ending) {
  Floats sums[Rows][Vectors] = {};
  const float* column = left.data;
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step, panel += kPanel, column += left.across) {
    Floats right[Vectors];
    DLPROF_UNROLL for (int part = 0; part < Vectors; ++part) right[part] =
        load(panel + part * kLanes);
    DLPROF_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats factor = all(column[row * left.down]);
      DLPROF_UNROLL for (int part = 0; part < Vectors; ++part) sums[row][part] +=
          factor * right[part];
    }
  }
  const Source start = ending.start;
  if (columns == Vectors * kLanes && result.across == 1 && (!start.data || start.across == 1)) {
    DLPROF_UNROLL for (int row = 0; row < Rows; ++row)
        DLPROF_UNROLL for (int part = 0; part < Vectors; ++part) {
      Floats value = sums[row][part];
      if (start.data) value += load(start.data + row * start.down + part * kLanes);
      store(result.data + row * result.down + part * kLanes,
            ending.limits ? (*ending.limits)(value) : value);
    }
    return;
  }
  float tile[Rows][Vectors * kLanes];
  DLPROF_UNROLL for (int row = 0; row < Rows; ++row)
      DLPROF_UNROLL for (int part = 0; part < Vectors; ++part)
          store(tile[row] + part * kLanes, sums[row][part]);
  const Limits* limits = ending.limits;
  for (int64_t place = 0; place < columns; ++place)
    DLPROF_UNROLL for (int row = 0; row < Rows; ++row) {
      const float value = start.data ? tile[row][place] + start.at(row, place) : tile[row][place];
      result.at(row, place) = limits ? std::clamp(value, limits->low, limits->high) : value;
    }
}

template <int Rows = kTileRows, int Vectors = kTileVectors, typename... Rest>
DLPROF_INLINE void multiply_tile_of(int64_t rows, int64_t vectors, const Rest&... rest) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile_of<Rows - 1, Vectors>(rows, vectors, rest...);
  if constexpr (Vectors > 1)
    if (vectors < Vectors) return multiply_tile_of<Rows, Vectors - 1>(rows, vectors, rest...);
  multiply_tile<Rows, Vectors>(rest...);
}

struct Sizes {
  int64_t rows, columns, depth;
};

inline void multiply_panels(Source left, const float* panels, Sizes sizes, Target result,
                            const Ending& ending) {
  for (int64_t row = 0; row < sizes.rows; row += kTileRows)
    for (int64_t column = 0; column < sizes.columns; column += kPanel) {
      const int64_t width = std::min<int64_t>(kPanel, sizes.columns - column);
      multiply_tile_of(sizes.rows - row, parts_of(width, kLanes), left.from(row, 0),
                       panels + column * sizes.depth, sizes.depth, width, result.from(row, column),
                       ending.from(row, column));
    }
}

// A right side that is copied once and serves many products, whole or by its top left corner.
class Panels {
 public:
  void pack(Source right, int64_t depth, int64_t columns) {
    room_.resize(depth * parts_of(columns, kPanel) * kTileVectors);
    pack_panels(right, depth_ = depth, columns, reinterpret_cast<float*>(room_.data()));
  }

  void multiply(Source left, Sizes sizes, Target result, Source start = {}) const {
    for (int64_t column = 0; column < sizes.columns; column += kPanel)
      multiply_panels(left, reinterpret_cast<const float*>(room_.data()) + column * depth_,
                      {sizes.rows, std::min<int64_t>(kPanel, sizes.columns - column), sizes.depth},
                      result.from(0, column), Ending{start}.from(0, column));
  }

 private:
  std::vector<Floats> room_;
  int64_t depth_ = 0;
};

// A block of the right side stays in the second-level cache while all rows pass by it.
inline void multiply_here(Source left, Source right, Sizes sizes, Target result, Source start) {
  constexpr int64_t kBlock = 64 * 1024, kMostColumns = 256, kStrip = 8 * kTileRows;
  const int64_t width =
      parts_of(parts_of(sizes.columns, parts_of(sizes.columns, kMostColumns)), kPanel) * kPanel;
  const int64_t deep =
      parts_of(sizes.depth, parts_of(sizes.depth, std::min<int64_t>(kBlock / width, 768)));
  float* panels = room_for<0>(width * deep);
  // Read in place, each step along such a side would touch another page.
  float* strip = left.down == 1 && left.across > 64 ? room_for<1>(kStrip * deep) : nullptr;
  for (int64_t column = 0; column < sizes.columns; column += width)
    for (int64_t done = 0; done < sizes.depth; done += deep) {
      const int64_t depth = std::min(deep, sizes.depth - done),
                    columns = std::min(width, sizes.columns - column);
      pack_panels(right.from(done, column), depth, columns, panels);
      const Ending ending{done ? result.source() : start};
      for (int64_t row = 0; row < sizes.rows; row += kStrip) {
        const int64_t rows = std::min(kStrip, sizes.rows - row);
        Source part = left.from(row, done);
        if (strip && rows == kStrip) {
          for (int64_t step = 0; step < depth; ++step)
            std::memcpy(strip + step * kStrip, &part.at(0, step), 4 * kStrip);
          part = {strip, 1, kStrip};
        }
        multiply_panels(part, panels, {rows, columns, depth}, result.from(row, column),
                        ending.from(row, column));
      }
    }
}

inline void multiply(Source left, Source right, Sizes sizes, Target result, Source start) {
  constexpr int64_t kWorkPerThread = 1 << 17, kPackingInRows = 24;
  const int64_t most = at::in_parallel_region() ? 1 : at::get_num_threads();
  const int64_t threads =
      std::clamp<int64_t>(sizes.rows * sizes.columns * sizes.depth / kWorkPerThread, 1, most);
  // The grid of threads with the least work for each, its copy of the right side included.
  int64_t height = sizes.rows, width = sizes.columns;
  for (int64_t across = threads; across >= 1; --across) {
    const int64_t rows = parts_of(parts_of(sizes.rows, threads / across), kTileRows) * kTileRows;
    const int64_t columns = parts_of(parts_of(sizes.columns, across), kPanel) * kPanel;
    if ((rows + kPackingInRows) * columns < (height + kPackingInRows) * width)
      height = rows, width = columns;
  }
  const int64_t across = parts_of(sizes.columns, width);
  at::parallel_for(0, across * parts_of(sizes.rows, height), 1, [&](int64_t begin, int64_t end) {
    for (int64_t cell = begin; cell < end; ++cell) {
      const int64_t row = cell / across * height, column = cell % across * width;
      const Sizes own{std::min(height, sizes.rows - row), std::min(width, sizes.columns - column),
                      sizes.depth};
      multiply_here(left.from(row, 0), right.from(0, column), own, result.from(row, column),
                    Ending{start}.from(row, column).start);
    }
  });
}

// Whole products go to each thread if there are enough. Otherwise each product is shared out.
template <typename Product>
void for_batch(int64_t batch, Product product) {
  auto some = [&](int64_t begin, int64_t end) {
    while (begin < end) product(begin++);
  };
  if (batch > 1 && batch >= at::get_num_threads())
    at::parallel_for(0, batch, 1, some);
  else
    some(0, batch);
}

}  // namespace dlprof
