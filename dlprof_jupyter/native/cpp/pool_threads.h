// Threads for pools that are wider than one, each of which needs an OpenMP team of its own.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace dlprof {

class PoolThread {
 public:
  explicit PoolThread(std::vector<int64_t> cpus) : thread_([this, cpus] { serve(cpus); }) {}

  ~PoolThread() {
    hand_over({}, true);
    thread_.join();
  }

  std::future<void> start(std::function<void()> work) {
    std::packaged_task<void()> job(std::move(work));
    auto done = job.get_future();
    hand_over(std::move(job), false);
    return done;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::packaged_task<void()> job_;
  bool is_retired_ = false;
  std::thread thread_;

  void hand_over(std::packaged_task<void()> job, bool retires) {
    std::lock_guard lock(mutex_);
    job_ = std::move(job);
    is_retired_ = retires;
    changed_.notify_one();
  }

  void serve(const std::vector<int64_t>& cpus) {
#ifdef __linux__
    // It has inherited the caller's mask, which OpenMP may have bound to one core.
    cpu_set_t mask;
    CPU_ZERO(&mask);
    for (auto cpu : cpus) CPU_SET(cpu, &mask);
    sched_setaffinity(0, sizeof mask, &mask);
#endif
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return is_retired_ || job_.valid(); });
      if (is_retired_) return;
      auto job = std::move(job_);
      lock.unlock();
      job();
    }
  }
};

}  // namespace dlprof
