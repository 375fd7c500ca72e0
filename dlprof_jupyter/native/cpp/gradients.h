// What an optimizer does with whole gradients: adding an embedding's rows, and norms for clipping.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_norm_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/add_native.h>
#include <ATen/ops/scalar_tensor.h>

#include "tensors.h"
#include "vectors.h"

namespace dlprof {
namespace {

// Each row belongs to one thread, so repeated rows are added in their order.
void add_rows(float* table, int64_t width, const int64_t* rows, const float* values, int64_t count,
              float factor) {
  constexpr size_t kAhead = 8;
  const int64_t owners = std::clamp<int64_t>(count * width / 32768, 1, at::get_num_threads());
  at::parallel_for(0, owners, 1, [=](int64_t begin, int64_t end) {
    std::vector<int64_t> own(count);
    size_t found = 0;
    for (int64_t place = 0; place < count; ++place) {
      const int64_t owner = uint64_t(uint32_t(rows[place] * 2654435761u)) * owners >> 32;
      own[found] = place;
      found += owner >= begin && owner < end;
    }
    for (size_t next = 0; next < found; ++next) {
      // The rows lie anywhere in a table that is far larger than the caches.
      const float* coming = table + rows[own[std::min(next + kAhead, found - 1)]] * width;
      for (int64_t at = 0; at < std::min<int64_t>(width, 256); at += 16)
        __builtin_prefetch(coming + at, 1);
      float* row = table + rows[own[next]] * width;
      const float* added = values + own[next] * width;
      for_vectors(0, width, [=](int64_t at, int64_t some) {
        store(row + at, load(row + at, some) + load(added + at, some) * factor, some);
      });
    }
  });
}

Tensor& add_sparse_(Tensor& table, const Tensor& gradient, const at::Scalar& alpha) {
  if (is_plain_float(table) && table.is_contiguous() && gradient.is_sparse() &&
      gradient.sparse_dim() == 1 && gradient.sizes() == table.sizes() &&
      is_plain_float(gradient._values()) && !gradient._values().is_alias_of(table) &&
      (alpha.isFloatingPoint() || alpha.isIntegral(false))) {
    const Tensor indices = gradient._indices().contiguous(),
                 values = gradient._values().contiguous();
    const int64_t *rows = indices.const_data_ptr<int64_t>(), count = indices.numel(),
                  height = table.size(0);
    if (std::all_of(rows, rows + count, [=](int64_t row) { return row >= 0 && row < height; })) {
      add_rows(table.mutable_data_ptr<float>(), table.numel() / height, rows,
               values.const_data_ptr<float>(), count, alpha.toFloat());
      return table;
    }
  }
  return at::native::add_sparse_(table, gradient, alpha);
}

double sum_of_squares(const float* values, int64_t begin, int64_t end) {
  constexpr int64_t kInFloat = 2048;
  double total = 0;
  for (; begin < end; begin += kInFloat) {
    Floats sums{};
    for_vectors(begin, std::min(end, begin + kInFloat), [&](int64_t at, int64_t count) {
      const Floats some = load(values + at, count);
      sums += some * some;
    });
    total += sum(sums);
  }
  return total;
}

// torch takes each on one thread.
std::vector<Tensor> foreach_norm(at::TensorList tensors, const at::Scalar& order,
                                 std::optional<at::ScalarType> type) {
  auto is_simple = [](const Tensor& one) {
    return is_plain_float(one) && one.is_non_overlapping_and_dense();
  };
  if (type || order.isComplex() || !order.equal(2) || tensors.empty() ||
      !std::ranges::all_of(tensors, is_simple))
    return at::compositeexplicitautograd::_foreach_norm(tensors, order, type);
  std::vector<Tensor> norms;
  for (const Tensor& one : tensors) {
    const float* values = one.const_data_ptr<float>();
    auto part = [=](int64_t begin, int64_t end, double) {
      return sum_of_squares(values, begin, end);
    };
    // Rounded before the root, so that it overflows where torch's does.
    const float square = at::parallel_reduce(0, one.numel(), 32768, 0.0, part, std::plus<>());
    norms.push_back(at::scalar_tensor(std::sqrt(square), one.options()));
  }
  return norms;
}

}  // namespace
}  // namespace dlprof
