// Pointwise and depthwise convolutions, forward and backward, and the gradient of any dense one's
// filters, in our kernels where those are faster.
#pragma once

#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/zeros.h>

#include "layouts.h"
#include "products.h"
#include "windows.h"

namespace dlprof {
namespace {

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

class Convolution {
 public:
  // Nothing for any other kind, and for arguments that torch would refuse.
  static std::optional<Convolution> of(const Tensor& images, const Tensor& weight,
                                       at::IntArrayRef stride, at::IntArrayRef padding,
                                       at::IntArrayRef dilation, bool transposed, int64_t groups) {
    if (transposed || !is_float_or_bf16(images) || !is_like(weight, images) || images.dim() != 4 ||
        weight.dim() != 4 || stride.size() != 2 || padding.size() != 2 || dilation.size() != 2 ||
        images.size(1) != weight.size(1) * groups ||
        at::globalContext().deterministicAlgorithms() || !at::globalContext().userEnabledMkldnn())
      return {};
    Convolution made{images, weight};
    bool is_pointwise = groups == 1;
    for (int n : {0, 1}) {
      const Axis axis = made.axes[n] = {images.size(2 + n), weight.size(2 + n), stride[n],
                                        padding[n], dilation[n]};
      if (axis.stride < 1 || axis.padding < 0 || axis.dilation < 1) return {};
      if (axis.size + 2 * axis.padding <= axis.dilation * (axis.kernel - 1)) return {};
      is_pointwise &= axis.kernel == 1 && axis.stride == 1 && axis.padding == 0;
    }
    made.is_last =
        images.suggest_memory_format() == kLast || weight.suggest_memory_format() == kLast;
    made.is_depthwise =
        made.is_last && weight.size(1) == 1 && weight.size(0) == groups && groups >= kLanes;
    made.is_general = groups == 1 && !is_pointwise;
    return (made.is_depthwise || (groups == 1 && is_plain_float(images))) ? std::optional(made)
                                                                          : std::nullopt;
  }

  std::array<int64_t, 4> shape() const {
    return {images.size(0), weight.size(0), axes[0].outputs(), axes[1].outputs()};
  }

  // Way 0 is `in_torch`, and way 1 is `ours`.
  template <typename InTorch, typename Ours>
  auto fastest(int64_t purpose, InTorch in_torch, Ours ours) const {
    const int64_t pixels = images.numel() / images.size(1);
    const Tuner::Key key{-1 - 4 * purpose - 2 * is_plain_float(images) - is_last,
                         size_class(pixels),
                         weight.size(0),
                         weight.size(1),
                         weight.size(2) * weight.size(3),
                         axes[0].stride,
                         is_last ? 0 : size_class(images.size(0))};
    decltype(ours()) result;
    tuner.run(key, 2, 1, pixels, [&](int way) { return result = way ? ours() : in_torch(), true; });
    return result;
  }

  Tensor forward(const Tensor& bias) const {
    Tensor result = empty(shape());
    if (is_depthwise)
      filter(dense(images), bias.defined() ? bias.to(at::kFloat).contiguous() : bias, false,
             result);
    else
      mix_channels(dense(images), matrix().transposed(), bias, result);
    return result;
  }

  Tensor of_images(const Tensor& upstream) const {
    Tensor result = empty(images.sizes());
    if (is_depthwise)
      filter(upstream, {}, true, result);
    else
      mix_channels(upstream, matrix(), {}, result);
    return result;
  }

  Tensor of_weight(const Tensor& upstream) const {
    const Tensor made =
        is_depthwise
            ? as_stored(images, [&]<typename Number>() { return of_filters<Number>(upstream); })
        : is_general ? of_windows(upstream.contiguous(kLast))
                     : of_matrix(upstream);
    const Tensor result = empty(weight.sizes());
    return made.is_contiguous(layout()) ? made.as_strided(result.sizes(), result.strides())
                                        : result.copy_(made);
  }

  Tensor dense(const Tensor& tensor) const { return in_layout(tensor, layout()); }

  const Tensor &images, &weight;
  Axis axes[2];
  bool is_last, is_depthwise, is_general;

 private:
  at::MemoryFormat layout() const { return is_last ? kLast : at::MemoryFormat::Contiguous; }
  Source matrix() const {
    return {weight.const_data_ptr<float>(), weight.stride(0), weight.stride(1)};
  }
  Tensor empty(at::IntArrayRef sizes) const {
    return at::cpu::empty(sizes, images.options(), layout());
  }

  // `matrix` leads from the channels of `from` to those of `result`.
  void mix_channels(const Tensor& from, Source matrix, const Tensor& bias,
                    const Tensor& result) const {
    const int64_t batch = from.size(0), depth = from.size(1), channels = result.size(1),
                  plane = from.size(2) * from.size(3);
    const Source start =
        bias.defined() ? Source{bias.const_data_ptr<float>(), 0, bias.stride(0)} : Source{};
    const float* const given = from.const_data_ptr<float>();
    float* const made = result.mutable_data_ptr<float>();
    if (is_last)
      return multiply({given, depth, 1}, matrix, {batch * plane, channels, depth},
                      {made, channels, 1}, start);
    for_batch(batch, [&](int64_t image) {
      multiply(matrix.transposed(), {given + image * depth * plane, plane, 1},
               {channels, plane, depth}, {made + image * channels * plane, plane, 1},
               start.transposed());
    });
  }

  Tensor of_matrix(const Tensor& upstream) const {
    const Tensor given = dense(images);
    const Tensor left = upstream.transpose(0, 1).flatten(1);
    const Tensor right = given.transpose(0, 1).flatten(1).t();
    const Tensor made = in_parts(left, right, {});
    return (made.defined() ? made : in_our_kernel(left, right, {}, false, {})).view_as(weight);
  }

  // One long product with each pixel's window, gathered a cache's worth at a time.
  Tensor of_windows(const Tensor& upstream) const {
    constexpr int64_t kPixels = 192;
    const Tensor given = images.contiguous(kLast);
    const Reach down(axes[0]), across(axes[1]);
    const int64_t channels = images.size(1), filters = weight.size(0),
                  width = weight.numel() / filters, pixels = upstream.numel() / filters,
                  threads = at::get_num_threads();
    // Threads share the pixels while their own sums stay small beside those, and then the filters.
    const int64_t each =
        parts_of(pixels, std::clamp<int64_t>(pixels / std::max(2 * filters, kPixels), 1, threads));
    const int64_t parts = parts_of(pixels, each), rows = parts_of(filters, threads / parts),
                  bands = parts_of(filters, rows);
    const Tensor sums = at::cpu::empty({parts, filters, width}, images.options());
    float* const all_sums = sums.mutable_data_ptr<float>();
    at::parallel_for(0, parts * bands, 1, [&](int64_t begin, int64_t end) {
      std::vector<float> gathered(kPixels * width);
      for (int64_t cell = begin; cell < end; ++cell) {
        const int64_t first = cell / bands * each, last = std::min(pixels, first + each),
                      row = cell % bands * rows;
        float* const own = all_sums + (cell / bands * filters + row) * width;
        Window window(given.const_data_ptr<float>(), channels, down, across, first);
        for (int64_t pixel = first; pixel < last; pixel += kPixels) {
          const int64_t count = std::min(kPixels, last - pixel);
          window.gather(count, gathered.data());
          multiply_here({upstream.const_data_ptr<float>() + pixel * filters + row, 1, filters},
                        {gathered.data(), width, 1}, {std::min(rows, filters - row), width, count},
                        {own, width, 1}, pixel == first ? Source{} : Source{own, width, 1});
        }
      }
    });
    return (parts > 1 ? sums.sum(0) : sums)
        .view({filters, down.kernel, across.kernel, channels})
        .permute({0, 3, 1, 2});
  }

  void filter(const Tensor& from, const Tensor& bias, bool is_backward,
              const Tensor& result) const {
    const int64_t channels = weight.size(0);
    const Tensor by_tap = weight.flatten(1).t().to(at::kFloat).contiguous();
    const Depthwise layer{by_tap.const_data_ptr<float>(),
                          bias.defined() ? bias.const_data_ptr<float>() : nullptr, channels};
    const Reach down(axes[0], is_backward), across(axes[1], is_backward);
    as_stored(from, [&]<typename Number>() {
      Number* const made = writable<Number>(result);
      at::parallel_for(0, result.numel() / channels, parts_of(8192, channels),
                       [&](int64_t begin, int64_t end) {
                         Window window(readable<Number>(from), channels, down, across, begin);
                         layer.filter(window, end - begin, made + begin * channels);
                       });
    });
  }

  // Pixels are summed in parts: those can be shared out, and long sums in float32 would drift.
  template <typename Number>
  Tensor of_filters(const Tensor& upstream) const {
    const Tensor given = dense(images);
    const Reach down(axes[0]), across(axes[1]);
    const int64_t channels = weight.size(0), taps = down.kernel * across.kernel,
                  pixels = upstream.numel() / channels;
    const int64_t each = std::min<int64_t>(4096, parts_of(pixels, at::get_num_threads()));
    const Tensor parts =
        at::zeros({parts_of(pixels, each), taps, channels}, images.options().dtype(at::kFloat));
    float* const all_sums = parts.mutable_data_ptr<float>();
    at::parallel_for(0, parts.size(0), 1, [&](int64_t begin, int64_t end) {
      Window window(readable<Number>(given), channels, down, across, begin * each);
      for (int64_t part = begin; part < end; ++part)
        for (int64_t pixel = part * each, last = std::min(pixels, pixel + each); pixel < last;
             pixel += kPixelsAtOnce) {
          const Number *const *places = window.next(last - pixel),
                              *gradient = readable<Number>(upstream) + pixel * channels;
          float* const sums = all_sums + part * taps * channels;
          if (last - pixel >= kPixelsAtOnce)
            add_products<kPixelsAtOnce>(places, taps, gradient, channels, sums);
          else
            for (int64_t one = 0; one < last - pixel; ++one)
              add_products<1>(places + one * taps, taps, gradient + one * channels, channels, sums);
        }
    });
    return parts.sum(0).t().reshape_as(weight);
  }

  template <int Pixels, typename Number>
  static void add_products(const Number* const* places, int64_t taps, const Number* upstream,
                           int64_t channels, float* sums) {
    for_vectors(0, channels, [=](int64_t at, int64_t count) {
      Floats factors[Pixels];
      DLPROF_UNROLL for (int pixel = 0; pixel < Pixels; ++pixel) factors[pixel] =
          load(upstream + pixel * channels + at, count);
      for (int64_t tap = 0; tap < taps; ++tap) {
        Floats total = load(sums + tap * channels + at, count);
        DLPROF_UNROLL for (int pixel = 0; pixel < Pixels; ++pixel) total +=
            factors[pixel] * load(places[pixel * taps + tap] + at, count);
        store(sums + tap * channels + at, total, count);
      }
    });
  }
};

Tensor convolution(const Tensor& images, const Tensor& weight,
                   const std::optional<Tensor>& maybe_bias, at::IntArrayRef stride,
                   at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                   at::IntArrayRef output_padding, int64_t groups) {
  auto in_torch = [&] {
    return at::compositeexplicitautograd::convolution(images, weight, maybe_bias, stride, padding,
                                                      dilation, transposed, output_padding, groups);
  };
  const Tensor bias = maybe_bias.value_or(Tensor());
  const auto layer = Convolution::of(images, weight, stride, padding, dilation, transposed, groups);
  if (!layer || layer->is_general ||
      (bias.defined() &&
       !(is_like(bias, images) && bias.dim() == 1 && bias.size(0) == weight.size(0))))
    return in_torch();
  return layer->fastest(0, in_torch, [&] { return layer->forward(bias); });
}

Gradients convolution_backward(const Tensor& upstream, const Tensor& images, const Tensor& weight,
                               at::OptionalIntArrayRef bias_sizes, at::IntArrayRef stride,
                               at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                               at::IntArrayRef output_padding, int64_t groups,
                               std::array<bool, 3> wanted) {
  auto in_torch = [&](const Tensor& gradient, std::array<bool, 3> some) {
    return at::compositeexplicitautograd::convolution_backward(
        gradient, images, weight, bias_sizes, stride, padding, dilation, transposed, output_padding,
        groups, some);
  };
  const auto layer = Convolution::of(images, weight, stride, padding, dilation, transposed, groups);
  if (!layer || !is_like(upstream, images) || upstream.sizes() != at::IntArrayRef(layer->shape()))
    return in_torch(upstream, wanted);
  // Each gradient has its own race.
  const Tensor dense = layer->dense(upstream);
  auto images_in_torch = [&] { return std::get<0>(in_torch(dense, {true, false, false})); };
  auto weight_in_torch = [&] { return std::get<1>(in_torch(dense, {false, true, false})); };
  Tensor of_images, of_weight;
  if (wanted[0])
    of_images = layer->is_general
                    ? images_in_torch()
                    : layer->fastest(1, images_in_torch, [&] { return layer->of_images(dense); });
  if (wanted[1])
    of_weight = layer->fastest(2, weight_in_torch, [&] { return layer->of_weight(dense); });
  return {of_images, of_weight, wanted[2] ? dense.sum({0, 2, 3}) : Tensor()};
}

}  // namespace
}  // namespace dlprof
