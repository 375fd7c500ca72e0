// A depthwise or dense convolution and then a pointwise one, on tiles of pixels that stay in cache.
#include <ATen/ops/empty.h>

#include "multiply.h"
#include "tensors.h"
#include "windows.h"

namespace dlprof {
namespace {

Tensor packed(const Tensor& matrix) {
  const int64_t depth = matrix.size(0), columns = matrix.size(1);
  Tensor panels = at::empty({parts_of(columns, kPanel) * kPanel * depth}, matrix.options());
  pack_panels({matrix.const_data_ptr<float>(), matrix.stride(0), matrix.stride(1)}, depth, columns,
              panels.mutable_data_ptr<float>());
  return panels;
}

struct Layer {
  const float *weights, *bias;
  int64_t channels;
  Limits limits;

  Layer(const Tensor& panels, const Tensor& biases, double low, double high)
      : weights(panels.const_data_ptr<float>()),
        bias(biases.const_data_ptr<float>()),
        channels(biases.numel()),
        limits{float(low), float(high)} {}

  void multiply(const float* rows, int64_t count, int64_t depth, float* result) const {
    multiply_panels({rows, depth, 1}, weights, {count, channels, depth}, {result, channels, 1},
                    {{bias, 0, 1}, &limits});
  }
};

const float* patches(Window<float>& window, int64_t pixels, int64_t channels) {
  float *const first = room_for<1>(pixels * window.taps * channels), *next = first;
  for (; pixels > 0; --pixels) {
    const float* const* taps = window.next(1);
    for (int64_t tap = 0; tap < window.taps; ++tap) next = std::copy_n(taps[tap], channels, next);
  }
  return first;
}

// `geometry` is the kernel, stride, padding and dilation, each down and across. `limits` are two
// for each layer.
Tensor convolve(const Tensor& given, at::TensorList weights, at::IntArrayRef geometry,
                at::ArrayRef<double> limits, bool is_depthwise, int64_t tile) {
  const Tensor images = given.contiguous(at::MemoryFormat::ChannelsLast);
  const Layer first(weights[0], weights[1], limits[0], limits[1]),
      second(weights[2], weights[3], limits[2], limits[3]);
  const Reach down({images.size(2), geometry[0], geometry[2], geometry[4], geometry[6]});
  const Reach across({images.size(3), geometry[1], geometry[3], geometry[5], geometry[7]});
  Tensor result = at::empty({images.size(0), second.channels, down.places, across.places},
                            images.options(), at::MemoryFormat::ChannelsLast);
  const int64_t channels = images.size(1), pixels = result.numel() / second.channels;
  const float* const data = images.const_data_ptr<float>();
  float* const made = result.mutable_data_ptr<float>();
  tile = std::min(tile, pixels);
  at::parallel_for(0, pixels, kTileRows, [&](int64_t begin, int64_t end) {
    Window window(data, channels, down, across, begin);
    float* const between = room_for<0>(tile * first.channels);
    for (int64_t start = begin; start < end; start += tile) {
      const int64_t rows = std::min(tile, end - start);
      if (is_depthwise)
        Depthwise{first.weights, first.bias, channels, first.limits}.filter(window, rows, between);
      else
        first.multiply(patches(window, rows, channels), rows, window.taps * channels, between);
      second.multiply(between, rows, first.channels, made + start * second.channels);
    }
  });
  return result;
}

}  // namespace

TORCH_LIBRARY(dlprof_conv_pair, library) {
  library.def("packed", packed);
  library.def("convolve", convolve);
  library.def("lanes", [] { return int64_t(kLanes); });
}

}  // namespace dlprof
