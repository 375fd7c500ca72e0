// Copies into another layout, such as channels-last, as a batch of transposed matrices.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_cpu_dispatch.h>

#include "tensors.h"
#include "transpose.h"

namespace dlprof {

struct Extent {
  int64_t size = 1, stride = 0;
};

// The source's strides along the axes of a dense target, outermost first and merged where they can
// be.
inline c10::SmallVector<Extent, 6> extents_of(const Tensor& source, at::MemoryFormat layout) {
  c10::SmallVector<Extent, 6> found;
  const int64_t axes = source.dim();
  for (int64_t place = 0; place < axes; ++place) {
    const bool is_moved = place && layout != at::MemoryFormat::Contiguous;
    const int64_t axis = is_moved ? place % (axes - 1) + 1 : place;
    const Extent next{source.size(axis), source.stride(axis)};
    if (next.size == 1) continue;
    if (!found.empty() && found.back().stride == next.size * next.stride)
      found.back() = {found.back().size * next.size, next.stride};
    else
      found.push_back(next);
  }
  return found;
}

template <typename Word>
void transpose_all(const Tensor& source, Extent batch, Extent columns, Extent rows,
                   const Tensor& target) {
  constexpr int64_t kBlock = 64;
  const Word* const from = readable<Word>(source);
  Word* const to = writable<Word>(target);
  // The last block of each side takes the remainder too.
  const int64_t down = std::max<int64_t>(1, rows.size / kBlock),
                across = std::max<int64_t>(1, columns.size / kBlock);
  at::parallel_for(0, batch.size * down * across, 8, [=](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t matrix = block / (down * across), left = block / down % across * kBlock,
                    top = block % down * kBlock;
      transpose(from + matrix * batch.stride + top * rows.stride + left, rows.stride,
                top / kBlock + 1 == down ? rows.size - top : kBlock,
                left / kBlock + 1 == across ? columns.size - left : kBlock,
                to + (matrix * columns.size + left) * rows.size + top, rows.size);
    }
  });
}

// Nothing for any other kind of copy.
inline Tensor transposed_copy(const Tensor& source, at::MemoryFormat layout) {
  const auto type = source.scalar_type();
  const bool fits =
      layout == at::MemoryFormat::Contiguous || (layout == kLast && source.dim() == 4);
  if (!fits || source.numel() < 4096 || !is_plain(source) ||
      !(type == at::kFloat || type == at::kBFloat16 || type == at::kLong))
    return {};
  auto extents = extents_of(source, layout);
  if (extents.size() == 2) extents.insert(extents.begin(), Extent{});
  if (extents.size() != 3 || extents[1].stride != 1 ||
      std::min(extents[1].size, extents[2].size) < kLanes)
    return {};
  const Tensor target = at::cpu::empty(source.sizes(), source.options(), layout);
  const auto copy = type == at::kFloat  ? transpose_all<float>
                    : type == at::kLong ? transpose_all<int64_t>
                                        : transpose_all<uint16_t>;
  copy(source, extents[0], extents[1], extents[2], target);
  return target;
}

inline Tensor in_layout(const Tensor& tensor, at::MemoryFormat layout) {
  if (tensor.is_contiguous(layout)) return tensor;
  const Tensor copy = transposed_copy(tensor, layout);
  return copy.defined() ? copy : tensor.contiguous(layout);
}

}  // namespace dlprof
