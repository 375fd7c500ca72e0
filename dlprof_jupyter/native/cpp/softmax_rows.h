// Softmax and its gradient over one row of attention's scores, in place.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace dlprof {

// Less than about 1e-37 becomes zero, since subnormal numbers are slow. NaN stays.
DLPROF_INLINE Floats exponential(Floats x) {
  // Adding this rounds to a whole number, which then stands in the last bits.
  constexpr float kRounder = 1.5f * (1 << 23);
  const Floats shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Floats rest = x - power * 0.693145752f - power * 1.42860682e-6f;
  Floats series = all(1.f / 5040);
  DLPROF_UNROLL for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
      series = series * rest + term;
  const Floats made = series * Floats((Words(shifted) + 127) << 23);
  return x < -85 ? Floats{} : x > 88 ? all(INFINITY) : made;
}

inline float dot(const float* first, const float* second, int64_t length) {
  Floats total{};
  for_vectors(0, length, [&](int64_t at, int64_t count) {
    total += load(first + at, count) * load(second + at, count);
  });
  return sum(total);
}

// Only the first `seen` scores count, and the others become zero. There is room for whole vectors.
struct ScoreRow {
  float* scores;
  const float* mask;
  int64_t seen, length;
  float scale;

  DLPROF_INLINE Floats logits(int64_t at, int64_t count) const {
    const Floats scaled = load(scores + at) * scale;
    const Floats made = mask ? scaled + load(mask + at, count) : scaled;
    if (count == kLanes) return made;
    Integers lanes;
    DLPROF_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    return lanes < int(count) ? made : all(-INFINITY);
  }
};

// Returns the logarithm of the sum. As in torch, a row that is all masked gives zeros.
DLPROF_FLAT inline float softmax(const ScoreRow row) {
  Floats highest = all(-INFINITY), sums{};
  for_vectors(0, row.seen, [&](int64_t at, int64_t count) {
    const Floats logits = row.logits(at, count);
    highest = logits > highest ? logits : highest;
    store(row.scores + at, logits);
  });
  float top = highest[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, highest[lane]);
  if (top == -INFINITY) top = 0;
  for (int64_t at = 0; at < row.seen; at += kLanes) {
    const Floats weights = exponential(load(row.scores + at) - top);
    sums += weights;
    store(row.scores + at, weights);
  }
  const float total = sum(sums) == 0 ? 1 : sum(sums), share = 1 / total;
  for (int64_t at = 0; at < row.seen; at += kLanes)
    store(row.scores + at, load(row.scores + at) * share);
  std::fill(row.scores + row.seen, row.scores + row.length, 0.f);
  return top + std::log(total);
}

// The scores become weights, and `slopes` turns from the weights' gradient into the scores'.
DLPROF_FLAT inline void softmax_backward(const ScoreRow row, float log_sum, float mean_slope,
                                         float* slopes) {
  // A pass of its own, so that the logits round as they did going forward.
  for_vectors(0, row.seen,
              [&](int64_t at, int64_t count) { store(row.scores + at, row.logits(at, count)); });
  for (int64_t at = 0; at < row.seen; at += kLanes) {
    const Floats weights = exponential(load(row.scores + at) - log_sum);
    store(row.scores + at, weights);
    store(slopes + at, weights * (load(slopes + at) - mean_slope) * row.scale);
  }
  for (float* one : {row.scores, slopes}) std::fill(one + row.seen, one + row.length, 0.f);
}

}  // namespace dlprof
