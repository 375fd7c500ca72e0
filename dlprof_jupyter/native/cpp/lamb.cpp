// LAMB for many tensors in one call: a pass for the moments and norms, and a pass for the weights.
#include <ATen/Parallel.h>

#include <cmath>

#include "tensors.h"
#include "vectors.h"

namespace dlprof {
namespace {

struct Settings {
  double rate, beta1, beta2, eps, decay;
};

struct Squares {
  double weight = 0, update = 0;

  Squares operator+(Squares other) const { return {weight + other.weight, update + other.update}; }
};

class Parameter {
 public:
  const int64_t size;

  Parameter(const Tensor& weight, const Tensor& gradient, const Tensor& mean, const Tensor& square,
            double step, Settings settings)
      : size(weight.numel()),
        weight_(weight.mutable_data_ptr<float>()),
        mean_(mean.mutable_data_ptr<float>()),
        square_(square.mutable_data_ptr<float>()),
        gradient_(gradient.const_data_ptr<float>()),
        settings_(settings),
        mean_scale_(1 / (1 - std::pow(settings.beta1, step))),
        square_scale_(1 / (1 - std::pow(settings.beta2, step))) {}

  // The second pass follows at once, and goes backwards, to find what it needs still in the cache.
  void step() const {
    const int64_t blocks = parts_of(size, kBlock);
    std::vector<Squares> parts(blocks);
    at::parallel_for(0, blocks, kBlocksPerThread, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) parts[block] = advance(block * kBlock);
    });
    const Squares total = std::accumulate(parts.begin(), parts.end(), Squares{});
    const double trust =
        total.weight > 0 && total.update > 0 ? std::sqrt(total.weight / total.update) : 1;
    at::parallel_for(0, blocks, kBlocksPerThread, [&](int64_t begin, int64_t end) {
      for (int64_t block = end; block-- > begin;) move(block * kBlock, settings_.rate * trust);
    });
  }

  bool is_shared_out() const { return size > kBlock * kBlocksPerThread; }

 private:
  // Short enough for its sums in float32 to lose nothing that matters.
  static constexpr int64_t kBlock = 8192, kBlocksPerThread = 8;
  float *weight_, *mean_, *square_;
  const float* gradient_;
  Settings settings_;
  float mean_scale_, square_scale_;

  auto direction() const {
    return [mean_scale = mean_scale_, square_scale = square_scale_, eps = float(settings_.eps),
            decay = float(settings_.decay)](Floats weight, Floats mean, Floats square) {
      return mean * mean_scale / (square_root(square * square_scale) + eps) + weight * decay;
    };
  }

  Squares advance(int64_t begin) const {
    const float new_mean = 1 - settings_.beta1, beta2 = settings_.beta2,
                new_square = 1 - settings_.beta2;
    const auto update_of = direction();
    Floats weights{}, updates{};
    for_vectors(begin, std::min(size, begin + kBlock), [&, *this](int64_t at, int64_t count) {
      const Floats gradient = load(gradient_ + at, count), weight = load(weight_ + at, count);
      Floats mean = load(mean_ + at, count);
      mean += (gradient - mean) * new_mean;
      const Floats square = load(square_ + at, count) * beta2 + gradient * new_square * gradient;
      store(mean_ + at, mean, count);
      store(square_ + at, square, count);
      Floats update = update_of(weight, mean, square);
      // With an eps of zero, the unused lanes hold NaN.
      if (count < kLanes) update = load(reinterpret_cast<const float*>(&update), count);
      weights += weight * weight;
      updates += update * update;
    });
    return {sum(weights), sum(updates)};
  }

  void move(int64_t begin, float rate) const {
    const auto update_of = direction();
    for_vectors(begin, std::min(size, begin + kBlock), [&, *this](int64_t at, int64_t count) {
      const Floats weight = load(weight_ + at, count);
      store(weight_ + at,
            weight - update_of(weight, load(mean_ + at, count), load(square_ + at, count)) * rate,
            count);
    });
  }
};

bool is_ordinary(const Tensor& tensor) {
  return is_plain_float(tensor) && !tensor.key_set().has(c10::DispatchKey::Python) &&
         !tensor.is_inference();
}

// The passes walk through memory, so all four must lie in it alike, with no gaps.
bool lies_like(const Tensor& tensor, const Tensor& weight) {
  return is_ordinary(tensor) && tensor.sizes() == weight.sizes() &&
         (tensor.strides() == weight.strides() ||
          (tensor.is_contiguous() && weight.is_contiguous()));
}

// Five tensors for each parameter, as in `_ParameterState`. It returns the places of those it left.
std::vector<int64_t> step(at::TensorList tensors, double rate, double beta1, double beta2,
                          double eps, double decay) {
  std::vector<int64_t> left;
  std::vector<Parameter> large, small;
  for (size_t first = 0; first + 5 <= tensors.size(); first += 5) {
    const Tensor &weight = tensors[first], &gradient = tensors[first + 1],
                 &mean = tensors[first + 2];
    const Tensor &square = tensors[first + 3], &steps = tensors[first + 4];
    if (!is_ordinary(weight) || !weight.is_non_overlapping_and_dense() ||
        !lies_like(gradient, weight) || !lies_like(mean, weight) || !lies_like(square, weight) ||
        !is_ordinary(steps)) {
      left.push_back(first / 5);
      continue;
    }
    const Parameter one(weight, gradient, mean, square, ++*steps.mutable_data_ptr<float>(),
                        {rate, beta1, beta2, eps, decay});
    (one.is_shared_out() ? large : small).push_back(one);
    weight.unsafeGetTensorImpl()->bump_version();
  }
  for (const Parameter& one : large) one.step();
  std::atomic<size_t> next = 0;
  at::parallel_for(0, small.size(), 1, [&](int64_t, int64_t) {
    for (size_t place; (place = next++) < small.size();) small[place].step();
  });
  return left;
}

}  // namespace

TORCH_LIBRARY(dlprof_lamb, library) { library.def("step", step); }

}  // namespace dlprof
