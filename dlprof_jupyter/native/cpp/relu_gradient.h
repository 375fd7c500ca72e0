// A ReLU's gradient for channels-last images, where the gradient that arrives is laid out
// otherwise: contiguous behind a mean, or as a few channels of each pixel behind a `cat`. torch
// takes those one number at a time, with a branch that cannot be predicted.
#pragma once

#include <ATen/ops/threshold_backward_cpu_dispatch.h>

#include "layouts.h"

namespace dlprof {
namespace {

bool are_unlike(const Tensor& upstream, const Tensor& images) {
  return is_float_or_bf16(images) && is_like(upstream, images) && images.dim() == 4 &&
         upstream.sizes() == images.sizes() && images.size(1) >= kLanes &&
         std::min(images.size(2), images.size(3)) > 1 && images.is_contiguous(kLast) &&
         !upstream.is_contiguous(kLast);
}

Tensor threshold_backward(const Tensor& arrived, const Tensor& images, const at::Scalar& limit) {
  if (!are_unlike(arrived, images) || limit.isComplex() || limit.toDouble() != 0)
    return at::cpu::threshold_backward(arrived, images, limit);
  const auto extents = extents_of(arrived, kLast);
  const bool has_rows =
      extents.size() == 2 && extents[1].size == images.size(1) && extents[1].stride == 1;
  const Tensor upstream = has_rows ? arrived : in_layout(arrived, kLast);
  const Tensor result = at::cpu::empty(images.sizes(), images.options(), kLast);
  const int64_t channels = images.size(1), apart = upstream.stride(3);
  as_stored(images, [&]<typename Number>() {
    const Number *const given = readable<Number>(images), *const passed =
                                                              readable<Number>(upstream);
    Number* const made = writable<Number>(result);
    at::parallel_for(0, images.numel() / channels, parts_of(32768, channels),
                     [=](int64_t begin, int64_t end) {
                       for (int64_t pixel = begin; pixel < end; ++pixel)
                         for_whole_vectors(channels, [&](int64_t at) {
                           const Floats gradient = load(passed + pixel * apart + at);
                           at += pixel * channels;
                           store(made + at, load(given + at) <= 0 ? Floats{} : gradient);
                         });
                     });
  });
  return result;
}

}  // namespace
}  // namespace dlprof
