// mm, addmm and bmm, each through whichever library is fastest for its shape.
#pragma once

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include "multiply.h"
#include "tensors.h"
#include "tuner.h"

namespace dlprof {
namespace {

enum Way { kTorch, kOnednn, kPackingRight, kPackingLeft, kInParts };
constexpr int64_t kLeastWork = 1 << 15;

Source source_of(const Tensor& matrix) {
  return {matrix.const_data_ptr<float>(), matrix.stride(-2), matrix.stride(-1)};
}

bool can_multiply(const Tensor& left, const Tensor& right, int64_t axes) {
  return is_plain_float(left) && is_plain_float(right) && left.dim() == axes &&
         right.dim() == axes && left.size(-1) == right.size(-2) &&
         (axes == 2 || left.size(0) == right.size(0)) &&
         left.numel() * right.size(-1) >= kLeastWork &&
         !at::globalContext().deterministicAlgorithms();
}

Tensor in_onednn(const Tensor& left, const Tensor& right, const Tensor& bias) {
  static const auto linear =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  if (left.dim() != 2) return {};
  const bool is_dense = right.is_contiguous() || right.t().is_contiguous();
  const bool takes_bias =
      !bias.defined() || (bias.dim() == 1 && bias.size(0) == right.size(1) && bias.is_contiguous());
  if (!linear || !at::globalContext().userEnabledMkldnn() || !is_dense || !takes_bias) return {};
  torch::jit::Stack stack{left,
                          right.t(),
                          bias.defined() ? bias : c10::IValue(),
                          "none",
                          c10::List<std::optional<at::Scalar>>(),
                          ""};
  linear->callBoxed(stack);
  return stack[0].toTensor();
}

Tensor in_our_kernel(const Tensor& left, const Tensor& right, const Tensor& bias, bool packs_left,
                     const Tensor& into) {
  auto shape = left.sizes().vec();
  shape.back() = right.size(-1);
  Tensor result = into.defined() ? into : at::cpu::empty(shape, left.options());
  const Sizes sizes{left.size(-2), right.size(-1), left.size(-1)};
  const Source first = source_of(left), second = source_of(right);
  const Source start = bias.defined() ? source_of(bias.expand(shape)) : Source{};
  float* const data = result.mutable_data_ptr<float>();
  for_batch(left.dim() == 3 ? left.size(0) : 1, [&](int64_t index) {
    const Source a{first.data + index * left.stride(0), first.down, first.across};
    const Source b{second.data + index * right.stride(0), second.down, second.across};
    const Target c{data + index * result.stride(0), sizes.columns, 1};
    if (!packs_left)
      multiply(a, b, sizes, c, start);
    else
      multiply(b.transposed(), a.transposed(), {sizes.columns, sizes.rows, sizes.depth},
               c.transposed(), start.transposed());
  });
  return result;
}

// A long sum into a small result, as for a weight's gradient: each thread takes a part of the sum.
Tensor in_parts(const Tensor& left, const Tensor& right, const Tensor& bias) {
  const int64_t rows = left.size(0), columns = right.size(1), depth = left.size(1),
                threads = at::get_num_threads();
  if (bias.defined() || threads == 1 || at::in_parallel_region() ||
      depth < threads * std::max(rows, columns))
    return {};
  const int64_t each = parts_of(depth, threads);
  Tensor parts = at::cpu::empty({parts_of(depth, each), rows, columns}, left.options());
  const Source first = source_of(left), second = source_of(right);
  float* const data = parts.mutable_data_ptr<float>();
  at::parallel_for(0, parts.size(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin, done = part * each; part < end; ++part, done += each)
      multiply_here(first.from(0, done), second.from(done, 0),
                    {rows, columns, std::min(each, depth - done)},
                    {data + part * rows * columns, columns, 1}, {});
  });
  return parts.sum(0);
}

template <typename Own>
Tensor fastest(const Tensor& left, const Tensor& right, const Tensor& bias, Own in_torch,
               const Tensor& into = {}) {
  const bool is_batch = left.dim() == 3;
  const int64_t form = (left.stride(-1) != 1) + 2 * (right.stride(-1) != 1) + 4 * bias.defined();
  const Tuner::Key key{form, is_batch ? size_class(left.size(0)) : 0, size_class(left.size(-2)),
                       size_class(right.size(-1)), size_class(left.size(-1))};
  Tensor result;
  auto run = [&](int way) {
    if (way == kTorch)
      result = in_torch();
    else if (way == kOnednn)
      result = in_onednn(left, right, bias);
    else if (way == kInParts)
      result = in_parts(left, right, bias);
    else
      result = in_our_kernel(left, right, bias, way == kPackingLeft, into);
    if (into.defined() && result.defined() && !result.is_same(into)) into.copy_(result);
    return result.defined();
  };
  tuner.run(key, is_batch ? kInParts : kInParts + 1, kOnednn + 1,
            double(left.numel()) * right.size(-1), run);
  return result;
}

Tensor mm(const Tensor& left, const Tensor& right) {
  auto in_torch = [&] { return at::cpu::mm(left, right); };
  return can_multiply(left, right, 2) ? fastest(left, right, {}, in_torch) : in_torch();
}

Tensor bmm(const Tensor& left, const Tensor& right) {
  auto in_torch = [&] { return at::cpu::bmm(left, right); };
  return can_multiply(left, right, 3) ? fastest(left, right, {}, in_torch) : in_torch();
}

bool can_add(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar& beta,
             const at::Scalar& alpha) {
  return can_multiply(left, right, 2) && is_plain_float(bias) && beta.equal(1) && alpha.equal(1) &&
         at::is_expandable_to(bias.sizes(), {left.size(0), right.size(1)});
}

Tensor addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar& beta,
             const at::Scalar& alpha) {
  auto in_torch = [&] { return at::cpu::addmm(bias, left, right, beta, alpha); };
  return can_add(bias, left, right, beta, alpha) ? fastest(left, right, bias, in_torch)
                                                 : in_torch();
}

// Compiled graphs bring the memory for their results.
bool can_fill(const Tensor& into, const Tensor& left, const Tensor& right) {
  return is_plain_float(into) && into.is_contiguous() &&
         into.sizes().equals({left.size(0), right.size(1)}) && !into.is_alias_of(left) &&
         !into.is_alias_of(right);
}

Tensor& mm_into(const Tensor& left, const Tensor& right, Tensor& into) {
  auto in_torch = [&] { return at::cpu::mm_out(into, left, right); };
  can_multiply(left, right, 2) && can_fill(into, left, right)
      ? fastest(left, right, {}, in_torch, into)
      : in_torch();
  return into;
}

Tensor& addmm_into(const Tensor& bias, const Tensor& left, const Tensor& right,
                   const at::Scalar& beta, const at::Scalar& alpha, Tensor& into) {
  auto in_torch = [&] { return at::cpu::addmm_out(into, bias, left, right, beta, alpha); };
  const bool is_plain = can_add(bias, left, right, beta, alpha) && can_fill(into, left, right) &&
                        !into.is_alias_of(bias);
  is_plain ? fastest(left, right, bias, in_torch, into) : in_torch();
  return into;
}

}  // namespace
}  // namespace dlprof
