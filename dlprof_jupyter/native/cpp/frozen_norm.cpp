// A scale and shift for each channel, with a residual and a ReLU, in one pass each way.
#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>

#include "tensors.h"
#include "vectors.h"

namespace dlprof {
namespace {

using Maybe = std::optional<Tensor>;

at::MemoryFormat layout_of(const Tensor& images) {
  return images.is_contiguous() ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
}

// Calls `work(place, count, of_channel)` for each vector. `of_channel` reads one of the channels'
// terms.
template <typename Work>
void for_images(const Tensor& images, Work work) {
  const int64_t channels = images.size(1);
  const bool has_planes = images.is_contiguous();
  const int64_t length = has_planes ? images.size(2) * images.size(3) : channels;
  at::parallel_for(
      0, images.numel() / length, parts_of(32768, length), [=](int64_t begin, int64_t end) {
        for (int64_t run = begin; run < end; ++run) {
          const int64_t first = run * length, channel = run % channels;
          if (has_planes)
            for_vectors(0, length, [&](int64_t at, int64_t count) {
              work(first + at, count, [&](const float* terms) { return all(terms[channel]); });
            });
          else
            for_vectors(0, length, [&](int64_t at, int64_t count) {
              work(first + at, count, [&](const float* terms) { return load(terms + at, count); });
            });
        }
      });
}

Tensor forward(const Tensor& images, const Tensor& scale, const Tensor& shift,
               const Maybe& residual, bool relu) {
  Tensor result = at::empty_like(images);
  const Tensor added = residual ? residual->contiguous(layout_of(images)) : Tensor();
  const float *given = images.const_data_ptr<float>(),
              *extra = residual ? added.const_data_ptr<float>() : nullptr;
  const float *scales = scale.const_data_ptr<float>(), *shifts = shift.const_data_ptr<float>();
  float* made = result.mutable_data_ptr<float>();
  for_images(images, [=](int64_t at, int64_t count, auto of_channel) {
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
  const Tensor result = saved.contiguous(layout_of(saved));
  const Tensor dense = upstream.contiguous(layout_of(result));
  Tensor of_images = at::empty_like(result);
  Maybe of_residual = has_residual ? Maybe(at::empty_like(result)) : std::nullopt;
  const float *given = dense.const_data_ptr<float>(), *results = result.const_data_ptr<float>();
  const float* scales = scale.const_data_ptr<float>();
  float *first = of_images.mutable_data_ptr<float>(),
        *second = has_residual ? of_residual->mutable_data_ptr<float>() : nullptr;
  for_images(result, [=](int64_t at, int64_t count, auto of_channel) {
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
