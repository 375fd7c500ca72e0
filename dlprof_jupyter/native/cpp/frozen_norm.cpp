// A scale and shift for each channel, with a residual and a ReLU, in one pass each way.
#include <ATen/ops/empty_like.h>

#include "channels.h"

namespace dlprof {
namespace {

using Maybe = std::optional<Tensor>;

Tensor forward(const Tensor& images, const Tensor& scale, const Tensor& shift,
               const Maybe& residual, bool relu) {
  const Channels channels(images);
  Tensor result = at::empty_like(images);
  const Tensor added = residual ? in_layout(*residual, channels.layout) : Tensor();
  const float *given = images.const_data_ptr<float>(),
              *extra = residual ? added.const_data_ptr<float>() : nullptr;
  const auto scales = channels.terms(scale), shifts = channels.terms(shift);
  float* made = result.mutable_data_ptr<float>();
  channels.for_all([=, scales = scales.data(), shifts = shifts.data()](int64_t at, int64_t count,
                                                                       auto of_channel) {
    Floats value = load(given + at, count) * of_channel(scales) + of_channel(shifts);
    if (extra) value += load(extra + at, count);
    store(made + at, relu ? Limits{0}(value) : value, count);
  });
  return result;
}

// Behind a ReLU that gave `saved`: the gradient of the images, and if wanted that of the residual.
std::tuple<Tensor, Maybe> backward(const Tensor& upstream, const Tensor& saved, const Tensor& scale,
                                   bool has_residual) {
  // A hook on saved tensors may hand back another layout.
  const Channels channels(saved);
  const Tensor result = in_layout(saved, channels.layout),
               dense = in_layout(upstream, channels.layout);
  Tensor of_images = at::empty_like(result);
  Maybe of_residual = has_residual ? Maybe(at::empty_like(result)) : std::nullopt;
  const float *given = dense.const_data_ptr<float>(), *results = result.const_data_ptr<float>();
  const auto scales = channels.terms(scale);
  float *first = of_images.mutable_data_ptr<float>(),
        *second = has_residual ? of_residual->mutable_data_ptr<float>() : nullptr;
  channels.for_all([=, scales = scales.data()](int64_t at, int64_t count, auto of_channel) {
    const Floats passed = load(results + at, count) <= 0 ? Floats{} : load(given + at, count);
    store(first + at, passed * of_channel(scales), count);
    if (second) store(second + at, passed, count);
  });
  return {of_images, of_residual};
}

}  // namespace

TORCH_LIBRARY(dlprof_frozen_norm, library) {
  library.def("forward", forward);
  library.def("backward", backward);
}

}  // namespace dlprof
