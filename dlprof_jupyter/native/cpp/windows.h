// Where the taps of a filter read in channels-last images, and a depthwise filter over them.
#pragma once

#include <algorithm>
#include <vector>

#include "vectors.h"

namespace dlprof {

constexpr int kPixelsAtOnce = 4;

struct Axis {
  int64_t size, kernel, stride, padding, dilation;

  int64_t outputs() const {
    return (size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1;
  }
};

// For each place along an axis and each tap, the place that it reads, or -1.
struct Reach {
  int64_t sources, places, kernel;
  std::vector<int64_t> table;

  // Backward, the input's places read the output's gradient.
  Reach(Axis axis, bool is_backward = false)
      : sources(is_backward ? axis.outputs() : axis.size),
        places(is_backward ? axis.size : axis.outputs()),
        kernel(axis.kernel),
        table(places * kernel, -1) {
    for (int64_t output = 0; output < axis.outputs(); ++output)
      for (int64_t tap = 0; tap < kernel; ++tap) {
        const int64_t input = output * axis.stride - axis.padding + tap * axis.dilation;
        if (input < 0 || input >= axis.size) continue;
        table[(is_backward ? input : output) * kernel + tap] = is_backward ? output : input;
      }
  }
};

// Walks over the pixels from `first` on. Padding is read from a row of zeros.
template <typename Number>
class Window {
 public:
  const int64_t taps;

  Window(const Number* images, int64_t channels, const Reach& down, const Reach& across,
         int64_t first)
      : taps(down.kernel * across.kernel),
        images_(images),
        channels_(channels),
        down_(down),
        across_(across),
        image_(first / across.places / down.places),
        row_(first / across.places % down.places),
        column_(first % across.places),
        zeros_(channels),
        places_(kPixelsAtOnce * taps, zeros_.data()) {}

  // The taps of the next few pixels, one pixel after another. Those beyond `count` stay readable.
  const Number* const* next(int64_t count) {
    const Number** place = places_.data();
    for (count = std::min<int64_t>(count, kPixelsAtOnce); count > 0; --count) {
      const int64_t *rows = &down_.table[row_ * down_.kernel],
                    *columns = &across_.table[column_ * across_.kernel];
      for (int64_t i = 0; i < down_.kernel; ++i) {
        const int64_t row = rows[i], line = (image_ * down_.sources + row) * across_.sources;
        for (int64_t j = 0; j < across_.kernel; ++j)
          *place++ =
              (row | columns[j]) < 0 ? zeros_.data() : images_ + (line + columns[j]) * channels_;
      }
      if (++column_ < across_.places) continue;
      column_ = 0;
      if (++row_ == down_.places) row_ = 0, ++image_;
    }
    return places_.data();
  }

  // Copies the windows of the next pixels, one behind the other.
  void gather(int64_t count, Number* to) {
    for (; count > 0; count -= kPixelsAtOnce) {
      const Number* const* place = next(count);
      for (const auto end = place + std::min<int64_t>(count, kPixelsAtOnce) * taps; place < end;) {
        // Taps that are neighbours in the image go in one copy.
        const Number* const from = *place;
        int64_t length = channels_;
        while (++place < end && *place == from + length && from != zeros_.data())
          length += channels_;
        to = std::copy_n(from, length, to);
      }
    }
  }

 private:
  const Number* images_;
  const int64_t channels_;
  const Reach &down_, &across_;
  int64_t image_, row_, column_;
  const std::vector<Number> zeros_;
  std::vector<const Number*> places_;
};

// It needs a vector's worth of channels. Its weights lie by tap, then by channel.
struct Depthwise {
  const float *weights, *bias;
  int64_t channels;
  Limits limits;

  template <typename Number>
  void filter(Window<Number>& window, int64_t pixels, Number* result) const {
    const Depthwise own = *this;
    for (; pixels > 0; pixels -= kPixelsAtOnce, result += kPixelsAtOnce * channels) {
      const Number* const* taps = window.next(pixels);
      int64_t first = 0;
      for (; first + 2 * kLanes <= own.channels; first += 2 * kLanes)
        own.part<2>(taps, window.taps, first, pixels, result);
      // The last vector overlaps the one before it.
      for (; first < own.channels; first += kLanes)
        own.part<1>(taps, window.taps, std::min(first, own.channels - kLanes), pixels, result);
    }
  }

  template <int Vectors, typename Number>
  DLPROF_INLINE void part(const Number* const* taps, int64_t count, int64_t first, int64_t pixels,
                          Number* result) const {
    Floats sums[kPixelsAtOnce][Vectors];
    DLPROF_UNROLL for (int pixel = 0; pixel < kPixelsAtOnce; ++pixel)
        DLPROF_UNROLL for (int part = 0; part < Vectors; ++part) sums[pixel][part] =
            bias ? load(bias + first + part * kLanes) : Floats{};
    for (int64_t tap = 0; tap < count; ++tap)
      DLPROF_UNROLL for (int part = 0; part < Vectors; ++part) {
        const Floats weight = load(weights + tap * channels + first + part * kLanes);
        DLPROF_UNROLL for (int pixel = 0; pixel < kPixelsAtOnce; ++pixel) sums[pixel][part] +=
            weight * load(taps[pixel * count + tap] + first + part * kLanes);
      }
    DLPROF_UNROLL for (int pixel = 0; pixel < kPixelsAtOnce; ++pixel)
        DLPROF_UNROLL for (int part = 0; part < Vectors; ++part) if (pixel < pixels)
            store(result + pixel * channels + first + part * kLanes, limits(sums[pixel][part]));
  }
};

}  // namespace dlprof
