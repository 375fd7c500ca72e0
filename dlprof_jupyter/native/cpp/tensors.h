// What every library here asks of a tensor.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>

#include "vectors.h"

namespace dlprof {

using at::Tensor;

constexpr auto kLast = at::MemoryFormat::ChannelsLast;

inline bool is_plain(const Tensor& tensor) {
  // Only older versions of torch have named tensors.
  auto has_names = [](const auto& one) {
    if constexpr (requires { one.has_names(); }) return one.has_names();
    return false;
  };
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         tensor.numel() > 0 && !has_names(tensor);
}

inline bool is_plain_float(const Tensor& tensor) {
  return is_plain(tensor) && tensor.scalar_type() == at::kFloat;
}

inline bool is_float_or_bf16(const Tensor& tensor) {
  return is_plain(tensor) &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16);
}

inline bool is_like(const Tensor& tensor, const Tensor& other) {
  return is_plain(tensor) && tensor.scalar_type() == other.scalar_type();
}

// Calls the template `work` with the type in which such a tensor is stored.
template <typename Work>
auto as_stored(const Tensor& tensor, Work work) {
  return tensor.scalar_type() == at::kFloat ? work.template operator()<float>()
                                            : work.template operator()<Upper>();
}

template <typename Number>
const Number* readable(const Tensor& tensor) {
  return static_cast<const Number*>(tensor.const_data_ptr());
}

template <typename Number>
Number* writable(const Tensor& tensor) {
  return static_cast<Number*>(tensor.mutable_data_ptr());
}

}  // namespace dlprof
