// Hands out the steps of one stage as their dependency counts reach zero.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <queue>
#include <thread>
#include <vector>

namespace dlprof {

struct Task {
  int64_t step, pool, threads;
  int needs = 0;
  std::vector<int> unblocks;
};

struct Stage {
  // In the order of their planned starts, so that a lower number is more urgent.
  std::vector<Task> tasks;
  int pools = 1;
};

class ReadySteps {
 public:
  static constexpr int kNone = -1;

  // A pool from `helping_pools` on is slower than the rest, and keeps to its own steps.
  ReadySteps(const Stage& stage, int helping_pools)
      : tasks_(stage.tasks), queues_(stage.pools), helping_(helping_pools), left_(tasks_.size()) {
    for (const Task& task : tasks_) {
      if (!task.needs) push(needs_.size());
      needs_.push_back(task.needs);
    }
  }

  bool is_over() const { return left_ <= 0; }
  bool has_any() const { return waiting_ > 0; }
  void abandon() { left_ = 0; }

  // One lock covers both halves, so that a pool keeps its chain, and that chain's data in its
  // cache.
  int exchange(int pool, int finished) {
    while (is_locked_.exchange(true, std::memory_order_acquire))
      while (is_locked_.load(std::memory_order_relaxed)) std::this_thread::yield();
    if (finished != kNone) {
      for (int next : tasks_[finished].unblocks)
        if (--needs_[next] == 0) push(next);
      --left_;
    }
    Queue* queue = &queues_[pool];
    if (queue->empty() && pool < helping_)
      for (Queue& other : queues_)
        if (!other.empty() && (queue->empty() || other.top() < queue->top())) queue = &other;
    int task = kNone;
    if (!queue->empty()) {
      task = queue->top();
      queue->pop();
      --waiting_;
    }
    is_locked_.store(false, std::memory_order_release);
    return task;
  }

 private:
  using Queue = std::priority_queue<int, std::vector<int>, std::greater<>>;
  const std::vector<Task>& tasks_;
  std::vector<Queue> queues_;
  std::vector<int> needs_;
  int helping_;
  std::atomic<int> left_, waiting_ = 0;
  std::atomic<bool> is_locked_ = false;

  void push(int task) {
    queues_[tasks_[task].pool].push(task);
    ++waiting_;
  }
};

}  // namespace dlprof
