// Batch norm in training, in one pass for the sums and one for the result, each way.
#pragma once

#include <ATen/Context.h>
#include <ATen/ops/native_batch_norm_backward_cpu_dispatch.h>
#include <ATen/ops/native_batch_norm_cpu_dispatch.h>

#include "channels.h"
#include "tuner.h"

namespace dlprof {
namespace {

using Maybe = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

bool is_given(const Maybe& tensor) { return tensor && tensor->defined(); }

// Images that are dense in just one of the layouts, so that there is no doubt about the result's.
bool can_normalise(const Tensor& images, std::initializer_list<Maybe> terms) {
  auto fits = [&](const Maybe& one) {
    return is_given(one) && is_plain_float(*one) && one->is_contiguous() &&
           one->sizes().equals({images.size(1)});
  };
  return is_float_or_bf16(images) && images.dim() == 4 && images.numel() >= 4096 &&
         images.is_contiguous() != images.is_contiguous(kLast) &&
         images.is_contiguous(images.suggest_memory_format()) && std::ranges::all_of(terms, fits) &&
         !at::globalContext().deterministicAlgorithms();
}

Tuner::Key key_of(Purpose purpose, const Tensor& images) {
  return {purpose,           images.is_contiguous(),
          images.itemsize(), size_class(images.size(0)),
          images.size(1),    size_class(images.size(2) * images.size(3))};
}

struct Moments {
  double mean, variance;
};

// Nothing where a value or its square is not finite.
template <typename Number>
std::optional<std::vector<Moments>> moments_of(const Channels& channels, const Number* given) {
  constexpr double kFarFromCentre = 4;
  const double count = channels.total / channels.channels;
  std::vector<Moments> found(channels.channels);
  // A sum of squares loses digits far from the mean. Then it is taken again, around that.
  for (int pass = 0; pass < 3; ++pass) {
    const auto centres = channels.terms_from([&](int64_t one) { return found[one].mean; });
    const auto sums =
        channels.sums([=, centres = centres.data()](int64_t at, int64_t some, auto of_channel) {
          const Floats gap = load(given + at, some) - of_channel(centres);
          return std::pair{gap, gap * gap};
        });
    bool is_near = true;
    for (int64_t one = 0; one < channels.channels; ++one) {
      const double gap = sums[one][0] / count, variance = sums[one][1] / count - gap * gap;
      if (!std::isfinite(variance)) return {};
      found[one] = {centres[one] + gap, std::max(variance, 0.0)};
      is_near &= gap * gap <= kFarFromCentre * kFarFromCentre * variance;
    }
    if (is_near) break;
  }
  return found;
}

Three batch_norm(const Tensor& images, const Maybe& weight, const Maybe& bias,
                 const Maybe& running_mean, const Maybe& running_variance, bool is_training,
                 double momentum, double epsilon) {
  auto in_torch = [&] {
    return at::cpu::native_batch_norm(images, weight, bias, running_mean, running_variance,
                                      is_training, momentum, epsilon);
  };
  if (!is_training || !(epsilon > 0) ||
      !can_normalise(images, {weight, bias, running_mean, running_variance}))
    return in_torch();
  auto ours = [&]<typename Number>() -> std::optional<Three> {
    const Channels channels(images);
    const Number* const given = readable<Number>(images);
    const auto moments = moments_of(channels, given);
    if (!moments) return {};
    const Tensor result = at::cpu::empty(images.sizes(), images.options(), channels.layout),
                 mean = at::cpu::empty(weight->sizes(), at::kFloat),
                 scale = at::cpu::empty(weight->sizes(), at::kFloat);
    float *const means = writable<float>(mean), *const scales = writable<float>(scale),
                 *const old_means = writable<float>(*running_mean),
                 *const old_variances = writable<float>(*running_variance);
    const double count = channels.total / channels.channels;
    const float* const weights = readable<float>(*weight);
    for (int64_t one = 0; const Moments& own : *moments) {
      means[one] = own.mean, scales[one] = 1 / std::sqrt(own.variance + epsilon);
      old_means[one] = momentum * own.mean + (1 - momentum) * old_means[one];
      old_variances[one] =
          momentum * own.variance * count / (count - 1) + (1 - momentum) * old_variances[one];
      ++one;
    }
    const auto centres = channels.terms(mean), shifts = channels.terms(*bias),
               factors =
                   channels.terms_from([&](int64_t one) { return scales[one] * weights[one]; });
    channels.for_all([given, made = writable<Number>(result), centres = centres.data(),
                      factors = factors.data(),
                      shifts = shifts.data()](int64_t at, int64_t some, auto of_channel) {
      const Floats gap = load(given + at, some) - of_channel(centres);
      store(made + at, gap * of_channel(factors) + of_channel(shifts), some);
    });
    return Three{result, mean, scale};
  };
  return faster_of(key_of(kNorm, images), images.numel(), in_torch,
                   [&] { return as_stored(images, ours); });
}

Three batch_norm_backward(const Tensor& upstream, const Tensor& images, const Maybe& weight,
                          const Maybe& running_mean, const Maybe& running_variance,
                          const Maybe& mean, const Maybe& scale, bool is_training, double epsilon,
                          std::array<bool, 3> wanted) {
  auto in_torch = [&] {
    return at::cpu::native_batch_norm_backward(upstream, images, weight, running_mean,
                                               running_variance, mean, scale, is_training, epsilon,
                                               wanted);
  };
  if (!is_training || !can_normalise(images, {weight, mean, scale}) || !is_like(upstream, images) ||
      upstream.sizes() != images.sizes())
    return in_torch();
  auto ours = [&]<typename Number>() {
    const Channels channels(images);
    const Tensor dense = in_layout(upstream, channels.layout);
    const Number *const given = readable<Number>(images), *const passed = readable<Number>(dense);
    const float *const scales = readable<float>(*scale), *const weights = readable<float>(*weight);
    const auto all_centres = channels.terms(*mean);
    const float* const centres = all_centres.data();
    const auto sums = channels.sums([=](int64_t at, int64_t some, auto of_channel) {
      const Floats gradient = load(passed + at, some);
      return std::pair{gradient, gradient * (load(given + at, some) - of_channel(centres))};
    });
    auto for_channels = [&](auto value) {
      const Tensor made = at::cpu::empty(weight->sizes(), at::kFloat);
      std::generate_n(writable<float>(made), channels.channels,
                      [&, one = 0]() mutable { return value(one++); });
      return made;
    };
    Tensor of_images, of_weight, of_bias;
    if (wanted[1])
      of_weight = for_channels([&](int64_t one) { return sums[one][1] * scales[one]; });
    if (wanted[2]) of_bias = for_channels([&](int64_t one) { return sums[one][0]; });
    if (!wanted[0]) return Three{of_images, of_weight, of_bias};
    of_images = at::cpu::empty(images.sizes(), images.options(), channels.layout);
    const double count = channels.total / channels.channels;
    const auto shifts = channels.terms_from([&](int64_t one) { return sums[one][0] / count; }),
               slopes = channels.terms_from(
                   [&](int64_t one) { return sums[one][1] * scales[one] * scales[one] / count; }),
               factors =
                   channels.terms_from([&](int64_t one) { return scales[one] * weights[one]; });
    channels.for_all([=, made = writable<Number>(of_images), shifts = shifts.data(),
                      slopes = slopes.data(),
                      factors = factors.data()](int64_t at, int64_t some, auto of_channel) {
      const Floats explained =
          of_channel(shifts) + (load(given + at, some) - of_channel(centres)) * of_channel(slopes);
      store(made + at, (load(passed + at, some) - explained) * of_channel(factors), some);
    });
    return Three{of_images, of_weight, of_bias};
  };
  return faster_of(key_of(kNormBackward, images), images.numel(), in_torch,
                   [&] { return as_stored(images, ours); });
}

}  // namespace
}  // namespace dlprof
