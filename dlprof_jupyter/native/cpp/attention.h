// Attention without dropout, which torch runs in one operator whose products cannot be chosen.
#pragma once

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/empty_like.h>

#include "products.h"
#include "softmax_rows.h"

namespace dlprof {
namespace {

// Every tensor's axes are the batch, the heads, the places in the sequence and the features.
class Attention {
 public:
  // Nothing for what is left to torch, which includes the arguments that it refuses.
  static std::optional<Attention> of(const Tensor& query, const Tensor& key, const Tensor& value,
                                     double dropout, bool is_causal,
                                     const std::optional<Tensor>& given_mask,
                                     std::optional<double> scale) {
    if (!has_rows(query, query) || !has_rows(key, query) || !has_rows(value, query) ||
        dropout != 0 || key.sizes() != value.sizes() || key.size(0) != query.size(0) ||
        key.size(3) != query.size(3) || query.size(1) % key.size(1) || key.size(2) > kMostKeys ||
        !(scale.value_or(1) > 0) || at::globalContext().deterministicAlgorithms())
      return {};
    Tensor mask = given_mask.value_or(Tensor());
    if (mask.defined()) {
      const std::array scores{query.size(0), query.size(1), query.size(2), key.size(2)};
      if (is_causal || !is_plain(mask) || (mask.dim() != 2 && mask.dim() != 4) ||
          !at::is_expandable_to(mask.sizes(), scores) ||
          !has_rows(mask = mask.expand(scores), query))
        return {};
    }
    return Attention{query, key,       value,
                     mask,  is_causal, float(scale.value_or(1 / std::sqrt(query.size(3))))};
  }

  template <typename InTorch, typename Ours>
  auto fastest(Purpose purpose, InTorch in_torch, Ours ours) const {
    return faster_of(
        {purpose, is_causal + 2 * mask.defined() + 4 * is_narrow(), size_class(all_heads(query)),
         size_class(query.size(2)), size_class(key.size(2)), query.size(3), sharing()},
        double(query.numel()) * key.size(2), in_torch, ours);
  }

  std::tuple<Tensor, Tensor> forward() const {
    if (is_narrow()) {
      const auto [result, log_sums] = widened().forward();
      return {at::empty_like(query).copy_(result), log_sums};
    }
    const Tensor result = at::empty_like(query), log_sums = by_place(query.sizes().slice(0, 3));
    const int64_t blocks = parts_of(query.size(2), kQueries), features = query.size(3);
    at::parallel_for(0, all_heads(query) * blocks, 1, [&](int64_t begin, int64_t end) {
      Panels keys, values;
      const Target scores = room_for_scores<0>();
      for (int64_t task = begin; task < end; ++task) {
        const Block block = block_of(task / blocks, task % blocks * kQueries);
        if (task == begin || task % (blocks * sharing()) == 0) {
          keys.pack(matrix(key, block.head / sharing()).transposed(), features, key.size(2));
          values.pack(matrix(value, block.head / sharing()), key.size(2), features);
        }
        keys.multiply(rows(query, block), {block.queries, block.keys, features}, scores);
        for (int64_t row = 0; row < block.queries; ++row)
          target(log_sums, block.head).at(block.first + row, 0) =
              softmax(row_of(scores, block, row));
        values.multiply(scores.source(), {block.queries, features, block.keys},
                        target(result, block.head).from(block.first, 0));
      }
    });
    return {result, log_sums};
  }

  bool fits(const Tensor& upstream, const Tensor& result, const Tensor& log_sums) const {
    return has_rows(upstream, query) && has_rows(result, query) && is_plain_float(log_sums) &&
           upstream.sizes() == query.sizes() && result.sizes() == query.sizes() &&
           log_sums.sizes() == query.sizes().slice(0, 3);
  }

  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& upstream, const Tensor& result,
                                              const Tensor& log_sums) const {
    if (is_narrow())
      return std::apply([](auto... each) { return std::tuple{each.to(at::kBFloat16)...}; },
                        widened().backward(wide(upstream), wide(result), log_sums));
    const Tensor of_query = by_place(query.sizes()), of_key = by_place(key.sizes()).zero_(),
                 of_value = by_place(key.sizes()).zero_();
    const int64_t features = query.size(3), length = key.size(2);
    at::parallel_for(0, all_heads(key), 1, [&](int64_t begin, int64_t end) {
      Panels keys, turned_keys, turned_values, other;
      const Target weights = room_for_scores<0>(), slopes = room_for_scores<1>();
      for (int64_t shared = begin; shared < end; ++shared) {
        keys.pack(matrix(key, shared), length, features);
        turned_keys.pack(matrix(key, shared).transposed(), features, length);
        turned_values.pack(matrix(value, shared).transposed(), features, length);
        for (int64_t head = shared * sharing(); head < (shared + 1) * sharing(); ++head)
          for (int64_t first = 0; first < query.size(2); first += kQueries) {
            const Block block = block_of(head, first);
            const Source queries = rows(query, block), given = rows(upstream, block);
            turned_keys.multiply(queries, {block.queries, block.keys, features}, weights);
            turned_values.multiply(given, {block.queries, block.keys, features}, slopes);
            for (int64_t row = 0; row < block.queries; ++row)
              softmax_backward(row_of(weights, block, row), rows(log_sums, block).at(row, 0),
                               dot(&given.at(row, 0), &rows(result, block).at(row, 0), features),
                               &slopes.at(row, 0));
            keys.multiply(slopes.source(), {block.queries, features, block.keys},
                          target(of_query, head).from(first, 0));
            for (auto [left, right, sums] : {std::tuple{weights, given, target(of_value, shared)},
                                             {slopes, queries, target(of_key, shared)}}) {
              other.pack(right, block.queries, features);
              other.multiply(left.source().transposed(), {block.keys, features, block.queries},
                             sums, sums.source());
            }
          }
      }
    });
    return {of_query, of_key, of_value};
  }

  Tensor query, key, value, mask;
  bool is_causal;
  float scale;

 private:
  // A block's scores span all keys, so beyond this they would leave the cache.
  static constexpr int64_t kQueries = 8 * kTileRows, kMostKeys = 8192;

  // Some queries of one head, and how many keys any of them sees.
  struct Block {
    int64_t head, first, queries, keys;
  };

  bool is_narrow() const { return query.scalar_type() == at::kBFloat16; }
  Attention widened() const {
    return {wide(query), wide(key), wide(value), mask.defined() ? wide(mask) : mask,
            is_causal,   scale};
  }
  // What is broadcast stays so.
  static Tensor wide(const Tensor& one) {
    Tensor stored = one;
    for (int axis = 0; axis < 3; ++axis)
      if (one.stride(axis) == 0) stored = stored.narrow(axis, 0, 1);
    return stored.to(at::kFloat, false, false, at::MemoryFormat::Contiguous).expand(one.sizes());
  }

  static bool has_rows(const Tensor& one, const Tensor& like) {
    return is_float_or_bf16(one) && is_like(one, like) && one.dim() == 4 && one.stride(3) == 1;
  }
  static int64_t all_heads(const Tensor& one) { return one.size(0) * one.size(1); }
  static int64_t offset(const Tensor& one, int64_t head) {
    return head / one.size(1) * one.stride(0) + head % one.size(1) * one.stride(1);
  }
  static Source matrix(const Tensor& one, int64_t head) {
    return {readable<float>(one) + offset(one, head), one.stride(2), 1};
  }
  static Source rows(const Tensor& one, Block block) {
    return matrix(one, block.head).from(block.first, 0);
  }
  static Target target(const Tensor& one, int64_t head) {
    return {writable<float>(one) + offset(one, head), one.stride(2), one.stride(-1)};
  }
  static Tensor by_place(at::IntArrayRef sizes) {
    auto stored = sizes.vec();
    std::swap(stored[1], stored[2]);
    return Tensor(at::cpu::empty(stored, at::kFloat)).transpose(1, 2);
  }

  // The heads of the query for each head of the key.
  int64_t sharing() const { return query.size(1) / key.size(1); }
  int64_t keys_seen_by(int64_t place) const {
    return is_causal ? std::min(place + 1, key.size(2)) : key.size(2);
  }
  Block block_of(int64_t head, int64_t first) const {
    const int64_t queries = std::min(kQueries, query.size(2) - first);
    return {head, first, queries, keys_seen_by(first + queries - 1)};
  }
  ScoreRow row_of(Target scores, Block block, int64_t row) const {
    return {&scores.at(row, 0), mask.defined() ? &rows(mask, block).at(row, 0) : nullptr,
            keys_seen_by(block.first + row), block.keys, scale};
  }
  // An odd number of vectors in a row spreads a column over the cache's sets.
  template <int Purpose>
  Target room_for_scores() const {
    const int64_t width = (parts_of(key.size(2), kLanes) | 1) * kLanes;
    return {room_for<Purpose>(kQueries * width), width, 1};
  }
};

std::tuple<Tensor, Tensor> attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                  double dropout, bool is_causal, const std::optional<Tensor>& mask,
                                  std::optional<double> scale) {
  auto in_torch = [&] {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout,
                                                                is_causal, mask, scale);
  };
  const auto layer = Attention::of(query, key, value, dropout, is_causal, mask, scale);
  if (!layer) return in_torch();
  return layer->fastest(kAttention, in_torch, [&] { return layer->forward(); });
}

std::tuple<Tensor, Tensor, Tensor> attend_backward(const Tensor& upstream, const Tensor& query,
                                                   const Tensor& key, const Tensor& value,
                                                   const Tensor& result, const Tensor& log_sums,
                                                   double dropout, bool is_causal,
                                                   const std::optional<Tensor>& mask,
                                                   std::optional<double> scale) {
  auto in_torch = [&] {
    return at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
        upstream, query, key, value, result, log_sums, dropout, is_causal, mask, scale);
  };
  const auto layer = Attention::of(query, key, value, dropout, is_causal, mask, scale);
  if (!layer || !layer->fits(upstream, result, log_sums)) return in_torch();
  return layer->fastest(kAttentionBackward, in_torch,
                        [&] { return layer->backward(upstream, result, log_sums); });
}

// How torch stores these results depends on its version, and compiled graphs rely on it.
bool attends_like_torch() {
  const Tensor given = Tensor(at::cpu::empty({2, 3, 4, 5}, at::kFloat)).zero_();
  const Attention ours{given, given, given, {}, false, 1};
  const auto forward = at::cpu::_scaled_dot_product_flash_attention_for_cpu(given, given, given);
  const auto& [result, log_sums] = forward;
  auto strides = [](const auto&... each) { return std::vector{each.strides().vec()...}; };
  return std::apply(strides, forward) == std::apply(strides, ours.forward()) &&
         std::apply(strides, at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
                                 given, given, given, given, result, log_sums, 0, false)) ==
             std::apply(strides, ours.backward(given, result, log_sums));
}

}  // namespace
}  // namespace dlprof
