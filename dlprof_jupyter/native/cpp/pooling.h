// torch pools contiguous images one number at a time, and channels-last ones in vectors. Two
// changes of layout cost far less than the difference.
#pragma once

#include <ATen/Context.h>
#include <ATen/ops/avg_pool2d_backward_cpu_dispatch.h>
#include <ATen/ops/avg_pool2d_cpu_dispatch.h>
#include <ATen/ops/max_pool2d_with_indices_cpu_dispatch.h>

#include "layouts.h"
#include "tuner.h"

namespace dlprof {
namespace {

// `pool(relay)` passes each of its images through `relay`, and its results come back contiguous.
template <typename Pool, typename Back>
auto pooled(Purpose purpose, const Tensor& images, at::IntArrayRef kernel, at::IntArrayRef stride,
            Pool pool, Back back) {
  auto in_torch = [&] { return pool([](const Tensor& one) { return one; }); };
  if (!is_float_or_bf16(images) || images.dim() != 4 || images.size(1) < kLanes ||
      images.size(2) * images.size(3) < kLanes || !images.is_contiguous() || kernel.empty() ||
      images.suggest_memory_format() == kLast || at::globalContext().deterministicAlgorithms())
    return in_torch();
  const Tuner::Key key{purpose,   size_class(images.numel()),     images.size(1), images.itemsize(),
                       kernel[0], stride.empty() ? 0 : stride[0], kernel.back()};
  return faster_of(key, images.numel(), in_torch, [&] {
    return back(pool([](const Tensor& one) { return in_layout(one, kLast); }));
  });
}

// Also by the strides of axes of size 1, from which later operators guess a layout.
Tensor standard(const Tensor& images) {
  return in_layout(images, at::MemoryFormat::Contiguous)
      .resize_(images.sizes(), at::MemoryFormat::Contiguous);
}

std::tuple<Tensor, Tensor> max_pool(const Tensor& images, at::IntArrayRef kernel,
                                    at::IntArrayRef stride, at::IntArrayRef padding,
                                    at::IntArrayRef dilation, bool rounds_up) {
  auto pool = [&](auto relay) {
    return at::cpu::max_pool2d_with_indices(relay(images), kernel, stride, padding, dilation,
                                            rounds_up);
  };
  return pooled(kMaxPool, images, kernel, stride, pool, [](const auto& both) {
    return std::tuple{standard(std::get<0>(both)), standard(std::get<1>(both))};
  });
}

Tensor average_pool(const Tensor& images, at::IntArrayRef kernel, at::IntArrayRef stride,
                    at::IntArrayRef padding, bool rounds_up, bool counts_padding,
                    std::optional<int64_t> divisor) {
  auto pool = [&](auto relay) {
    return at::cpu::avg_pool2d(relay(images), kernel, stride, padding, rounds_up, counts_padding,
                               divisor);
  };
  return pooled(kAveragePool, images, kernel, stride, pool, standard);
}

Tensor average_pool_backward(const Tensor& upstream, const Tensor& images, at::IntArrayRef kernel,
                             at::IntArrayRef stride, at::IntArrayRef padding, bool rounds_up,
                             bool counts_padding, std::optional<int64_t> divisor) {
  auto pool = [&](auto relay) {
    return at::cpu::avg_pool2d_backward(upstream.dim() == 4 ? relay(upstream) : upstream,
                                        relay(images), kernel, stride, padding, rounds_up,
                                        counts_padding, divisor);
  };
  return pooled(kAveragePoolBackward, images, kernel, stride, pool, standard);
}

}  // namespace
}  // namespace dlprof
