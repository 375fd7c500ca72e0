// Vectors as wide as the build allows, in the compiler's own portable notation.
#pragma once

#include <cstdint>
#include <cstring>

#define DLPROF_INLINE inline __attribute__((always_inline))
#define DLPROF_FLAT __attribute__((flatten))
#define DLPROF_UNROLL _Pragma("GCC unroll 16")

namespace dlprof {

#if defined(__AVX512F__) || defined(DLPROF_WIDEST)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

DLPROF_INLINE Floats all(float value) { return value - Floats{}; }

DLPROF_INLINE Floats load(const float* from, int64_t count = kLanes) {
  Floats made{};
  if (count >= kLanes)
    std::memcpy(&made, from, sizeof made);
  else
    std::memcpy(&made, from, 4 * count);
  return made;
}

DLPROF_INLINE void store(float* to, Floats values, int64_t count = kLanes) {
  if (count >= kLanes)
    std::memcpy(to, &values, sizeof values);
  else
    std::memcpy(to, &values, 4 * count);
}

// Numbers in bfloat16 are the upper halves of floats.
struct Upper {
  uint16_t bits;
};
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

DLPROF_INLINE Floats load(const Upper* from, int64_t count = kLanes) {
  Halves halves{};
  std::memcpy(&halves, from, count >= kLanes ? sizeof halves : 2 * count);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

// It rounds to the nearest, and to even in a tie.
DLPROF_INLINE void store(Upper* to, Floats values, int64_t count = kLanes) {
  const Words bits = Words(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
  const Halves halves =
      __builtin_convertvector((values == values ? rounded : bits | 0x400000) >> 16, Halves);
  std::memcpy(to, &halves, count >= kLanes ? sizeof halves : 2 * count);
}

// Calls `work(start, count)`. The count is a constant for all but the last vector.
template <typename Work>
DLPROF_INLINE void for_vectors(int64_t begin, int64_t end, Work work) {
  for (; begin + kLanes <= end; begin += kLanes) work(begin, kLanes);
  if (begin < end) work(begin, end - begin);
}

// Calls `work(start)`. The last vector overlaps the one before it.
template <typename Work>
DLPROF_INLINE void for_whole_vectors(int64_t count, Work work) {
  for (int64_t at = 0; at < count; at += kLanes) work(at + kLanes > count ? count - kLanes : at);
}

DLPROF_INLINE float sum(Floats values) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += values[lane];
  return total;
}

DLPROF_INLINE Floats square_root(Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

// Like torch's ReLU and ReLU6, it lets NaN through.
struct Limits {
  float low = -__builtin_inff(), high = __builtin_inff();

  DLPROF_INLINE Floats operator()(Floats values) const {
    values = all(low) > values ? all(low) : values;
    return all(high) < values ? all(high) : values;
  }
};

constexpr int64_t parts_of(int64_t size, int64_t each) { return (size + each - 1) / each; }

}  // namespace dlprof
