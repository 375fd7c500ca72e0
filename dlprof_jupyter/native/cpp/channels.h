// Walks over images that are contiguous or channels-last, with terms that belong to each channel.
#pragma once

#include <numeric>
#include <vector>

#include "layouts.h"

namespace dlprof {

// The work is given `(place, count, of_channel)` for each vector. `of_channel` reads from `terms`.
class Channels {
 public:
  const at::MemoryFormat layout;
  const int64_t channels, total;

  explicit Channels(const Tensor& images)
      : layout(images.is_contiguous() ? at::MemoryFormat::Contiguous : kLast),
        channels(images.size(1)),
        total(images.numel()),
        run_(layout == kLast ? run_of_pixels(channels) : images.size(2) * images.size(3)) {}

  template <typename Term>
  std::vector<float> terms_from(Term term) const {
    std::vector<float> made(layout == kLast ? run_ : channels);
    for (size_t at = 0; at < made.size(); ++at)
      made[at] = at < channels ? term(at) : made[at - channels];
    return made;
  }

  std::vector<float> terms(const Tensor& values) const {
    return terms_from([from = readable<float>(values)](int64_t channel) { return from[channel]; });
  }

  template <typename Work>
  void for_all(Work work) const {
    at::parallel_for(
        0, parts_of(total, run_), parts_of(kGrain, run_),
        [&](int64_t begin, int64_t end) DLPROF_FLAT {
          // Copies, which the compiler can keep in registers while the work stores.
          const Work own = work;
          const int64_t length = run_;
          for (int64_t run = begin, first = run * length; run < end; ++run, first += length)
            if (layout == kLast)
              for_vectors(0, std::min(length, total - first), [&](int64_t at, int64_t count) {
                own(first + at, count, [&](const float* terms) { return load(terms + at); });
              });
            else
              for_vectors(0, length, [&, channel = run % channels](int64_t at, int64_t count) {
                own(first + at, count, [&](const float* terms) { return all(terms[channel]); });
              });
        });
  }

  // For each channel, the sums of the two vectors that the work gives.
  template <typename Work>
  std::vector<std::array<double, 2>> sums(Work work) const {
    const int64_t runs = parts_of(total, run_),
                  parts = std::clamp<int64_t>(total / kGrain, 1, at::get_num_threads());
    std::vector<std::array<double, 2>> totals(parts * channels);
    at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        const int64_t first = runs * part / parts, last = runs * (part + 1) / parts;
        layout == kLast ? sum_pixels(work, first, last, &totals[part * channels])
                        : sum_planes(work, first, last, &totals[part * channels]);
      }
    });
    for (size_t at = channels; at < totals.size(); ++at)
      for (int n : {0, 1}) totals[at % channels][n] += totals[at][n];
    totals.resize(channels);
    return totals;
  }

 private:
  // Longer sums would drift in float32.
  static constexpr int64_t kGrain = 32768, kInFloat = 128, kShortestRun = 128;
  const int64_t run_;

  // Channels-last, a run is several pixels that fill whole vectors.
  static int64_t run_of_pixels(int64_t channels) {
    const int64_t least = std::lcm<int64_t>(channels, kLanes);
    return parts_of(kShortestRun, least) * least;
  }

  template <typename Work>
  DLPROF_FLAT void sum_planes(const Work work, int64_t begin, int64_t end,
                              std::array<double, 2>* totals) const {
    for (int64_t run = begin; run < end; ++run)
      for (int64_t done = 0, channel = run % channels; done < run_; done += kInFloat * kLanes) {
        Floats first{}, second{};
        for_vectors(done, std::min(run_, done + kInFloat * kLanes), [&](int64_t at, int64_t count) {
          const auto [a, b] =
              work(run * run_ + at, count, [&](const float* terms) { return all(terms[channel]); });
          first += first_lanes(a, count), second += first_lanes(b, count);
        });
        totals[channel][0] += sum(first), totals[channel][1] += sum(second);
      }
  }

  template <typename Work>
  DLPROF_FLAT void sum_pixels(const Work work, int64_t begin, int64_t end,
                              std::array<double, 2>* totals) const {
    const int64_t length = run_, stop = std::min(total, end * length);
    std::vector<Floats> room(2 * length / kLanes);
    float *const start_of_room = reinterpret_cast<float*>(room.data()), *const sums[] = {
                                                                            start_of_room,
                                                                            start_of_room + length};
    for (int64_t start = begin * length; start < stop;) {
      std::ranges::fill(room, Floats{});
      for (const int64_t last = std::min(stop, start + kInFloat * length); start < last;
           start += length)
        for_vectors(0, std::min(length, last - start), [&](int64_t at, int64_t count) {
          const auto [a, b] =
              work(start + at, count, [&](const float* terms) { return load(terms + at); });
          store(sums[0] + at, load(sums[0] + at) + first_lanes(a, count));
          store(sums[1] + at, load(sums[1] + at) + first_lanes(b, count));
        });
      for (int64_t pixel = 0; pixel < run_; pixel += channels)
        for (int64_t channel = 0; channel < channels; ++channel)
          for (int n : {0, 1}) totals[channel][n] += sums[n][pixel + channel];
    }
  }

  static DLPROF_INLINE Floats first_lanes(Floats values, int64_t count) {
    for (int64_t lane = count; lane < kLanes; ++lane) values[lane] = 0;
    return values;
  }
};

}  // namespace dlprof
