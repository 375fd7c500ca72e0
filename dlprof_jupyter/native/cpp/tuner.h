// Finds the fastest way for each kind of call, from the times of real calls. Nothing runs twice.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <bit>
#include <ctime>
#include <map>
#include <mutex>
#include <vector>

namespace dlprof {

// Sizes within a quarter of each other count as one, so that changing lengths share what is known.
inline int64_t size_class(int64_t size) {
  const int dropped = std::max(0, int(std::bit_width(uint64_t(size))) - 3);
  return size >> dropped << dropped;
}

// Unlike the wall clock, this stands still while the process is stopped or the thread is put aside.
inline double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

class Tuner {
 public:
  using Key = std::array<int64_t, 8>;

  // Way 0 is torch's own. `run(way)` says whether that way can take the call. The first few ways,
  // `cold` of them, may generate code in their first call.
  template <typename Run>
  void run(Key key, int ways, int cold, double work, Run run) {
    if (forced >= 0) return void(run(forced % ways) || run(0));
    key.back() = at::in_parallel_region() ? 1 : at::get_num_threads();
    // Waiting could last for ever in a forked child, and is never worth it.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!take(lock)) return void(run(0));
    Race& race = races_.try_emplace(key, ways, cold).first->second;
    const auto [way, is_timed] = race.next();
    lock.unlock();
    const double started = thread_seconds();
    const bool has_run = run(way);
    const double took = thread_seconds() - started;
    if (!has_run) run(0);
    if (is_timed && take(lock)) race.note(way, has_run ? took / work : kNever, took);
  }

  // For tests: one way for every call, or -1.
  std::atomic<int> forced = -1;

 private:
  static constexpr double kNever = 1e9, kHopeless = 1.3, kClearGain = 1.03;
  static constexpr size_t kFewest = 2, kMost = 9;
  // Long calls are seldom repeated within a step, and each is a good sample.
  static constexpr double kSecondsForEachWay = 0.1, kLongSeconds = 0.002;

  struct Race {
    std::vector<std::vector<double>> times;
    double seconds = 0;
    int cold, best = 0, last = -1;
    bool is_over = false;

    Race(int ways, int cold) : times(ways), cold(cold) {}

    // Stalls and a first call's set-up only add time, so a low quantile stands for a way.
    double time_of(int way) const {
      return times[way][(times[way].size() - 1) / 3] / (way ? 1 : kClearGain);
    }

    std::pair<int, bool> next() {
      for (size_t tried = 0; !is_over && tried < times.size(); ++tried) {
        last = (last + 1) % times.size();
        const size_t count = times[last].size();
        const bool is_long = last >= cold && seconds > kLongSeconds * times.size();
        if (count < (is_long ? 1 : kFewest)) return {last, true};
        const bool has_time = count < kFewest || seconds < kSecondsForEachWay * times.size();
        if (has_time && count < kMost && time_of(last) < kHopeless * time_of(best))
          return {last, true};
      }
      is_over = true;
      return {best, false};
    }

    void note(int way, double time, double took) {
      seconds += took;
      times[way].insert(std::ranges::upper_bound(times[way], time), time);
      for (size_t other = 0; other < times.size(); ++other)
        if (!times[other].empty() && (times[best].empty() || time_of(other) < time_of(best)))
          best = other;
    }
  };

  std::mutex mutex_;
  std::map<Key, Race> races_;

  static bool take(std::unique_lock<std::mutex>& lock) {
    for (int tries = 0; tries < 1000; ++tries)
      if (lock.try_lock()) return true;
    return false;
  }
};

// The first part of a key, for what is neither a product nor a convolution.
enum Purpose : int64_t {
  kNorm = 100,
  kNormBackward,
  kMaxPool,
  kAveragePool,
  kAveragePoolBackward,
  kAttention,
  kAttentionBackward
};

// Never destroyed, since other threads may still multiply at exit.
inline Tuner& tuner = *new Tuner;

// `ours` may give nothing, and then torch takes the call.
template <typename InTorch, typename Ours>
auto faster_of(Tuner::Key key, double work, InTorch in_torch, Ours ours) {
  std::optional<decltype(in_torch())> result;
  tuner.run(key, 2, 1, work, [&](int way) {
    way ? result = ours() : result = in_torch();
    return result.has_value();
  });
  return *std::move(result);
}

}  // namespace dlprof
