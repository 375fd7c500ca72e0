// What every library here asks of a tensor.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>

namespace dlprof {

using at::Tensor;

inline bool is_plain_float(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.is_cpu() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && tensor.numel() > 0;
}

}  // namespace dlprof
