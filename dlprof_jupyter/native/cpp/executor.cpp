// Runs a program under a plan, without Python's lock. One call at a time: the caller sees to that.
#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <omp.h>
#include <torch/library.h>

#include <map>

#include "pool_threads.h"
#include "program.h"
#include "ready_steps.h"

extern "C" {
// From Python's stable interface, so that neither its headers nor its version matter.
int PyGILState_Ensure();
void PyGILState_Release(int);
int PyErr_CheckSignals();
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
#ifdef __x86_64__
__attribute__((weak)) int MKL_Set_Num_Threads_Local(int);
#endif
}

namespace dlprof {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

struct Plan {
  int pools;
  bool is_on_team;
  Numbers cpus, sibling_cpus;
  std::vector<Stage> stages;
};

struct Graph {
  Program program;
  std::vector<Plan> plans;
  std::vector<double> milliseconds;
};

struct Interrupted {};
thread_local void* interruption[3];
// Never destroyed: at exit, or in a forked child, its threads could not be joined.
auto& pool_threads = *new std::map<std::pair<int, bool>, PoolThread>;

// torch's own setter would also empty oneDNN's caches.
void use_threads(int count) {
  omp_set_num_threads(count);
#ifdef __x86_64__
  if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(count);
#endif
}

class Run : c10::WarningHandler {
 public:
  explicit Run(Program& program) : program_(program) {}

  ~Run() override {
    use_threads(threads_);
    program_.clear();
  }

  void timed(std::vector<double>& milliseconds) {
    as_pool([&](torch::jit::Stack& stack) {
      milliseconds.clear();
      for (size_t step = 0; step < program_.steps.size(); ++step) {
        look_for_signals();
        auto started = Clock::now();
        program_.run(step, stack);
        milliseconds.push_back((Clock::now() - started) / 1.0ms);
      }
    });
    finish();
  }

  void planned(const Plan& plan) {
    for (const Stage& stage : plan.stages) {
      if (error_) break;
      if (stage.pools == 1)
        alone(stage);
      else
        side_by_side(plan, stage);
    }
    finish();
  }

 private:
  Program& program_;
  const int threads_ = at::get_num_threads();
  const c10::AutogradState modes_ = c10::AutogradState::get_tls_state();
  c10::impl::LocalDispatchKeySet keys_ = c10::impl::tls_local_dispatch_key_set();
  Clock::time_point looked_ = Clock::now();
  std::mutex mutex_;
  std::exception_ptr error_;
  std::vector<c10::Warning> warnings_;

  void process(const c10::Warning& warning) override {
    std::lock_guard lock(mutex_);
    warnings_.push_back(warning);
  }

  void finish() {
    for (const auto& warning : warnings_) c10::warn(warning);
    if (error_) std::rethrow_exception(error_);
  }

  // With the caller's modes. False after an error, which waits for `finish`.
  template <typename Work>
  bool as_pool(Work work) {
    // torch sets a thread's count when first asked, and would do so over ours.
    at::get_num_threads();
    // The graph holds its own derivatives and casts.
    auto skipped = keys_.excluded_ | c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset;
    c10::impl::ForceDispatchKeyGuard keys(keys_.included_, skipped);
    c10::WarningUtils::WarningHandlerGuard warnings(this);
    const c10::AutogradState own = c10::AutogradState::get_tls_state();
    c10::AutogradState::set_tls_state(modes_);
    bool is_fine = true;
    try {
      torch::jit::Stack stack;
      work(stack);
    } catch (...) {
      std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
      is_fine = false;
    }
    c10::AutogradState::set_tls_state(own);
    return is_fine;
  }

  void look_for_signals() {
    if (Clock::now() - looked_ < 50ms) return;
    int state = PyGILState_Ensure();
    bool has_raised = PyErr_CheckSignals();
    if (has_raised) PyErr_Fetch(&interruption[0], &interruption[1], &interruption[2]);
    PyGILState_Release(state);
    looked_ = Clock::now();
    if (has_raised) throw Interrupted();
  }

  void run(const Task& task, int64_t& threads, torch::jit::Stack& stack) {
    if (task.threads != threads) use_threads(threads = task.threads);
    program_.run(task.step, stack);
  }

  void alone(const Stage& stage) {
    as_pool([&](torch::jit::Stack& stack) {
      int64_t threads = 0;
      for (const Task& task : stage.tasks) {
        look_for_signals();
        run(task, threads, stack);
      }
    });
  }

  void serve(const Stage& stage, ReadySteps& ready, int pool) {
    bool is_fine = as_pool([&](torch::jit::Stack& stack) {
      int64_t threads = 0;
      for (int task = ready.exchange(pool, ReadySteps::kNone); !ready.is_over();) {
        if (task != ReadySteps::kNone)
          run(stage.tasks[task], threads, stack);
        else
          wait_for(ready);
        task = ready.exchange(pool, task);
        if (pool == 0) look_for_signals();
      }
    });
    if (!is_fine) ready.abandon();
  }

  static void wait_for(const ReadySteps& ready) {
    auto since = Clock::now();
    do {
      if (Clock::now() - since < 2ms)
        std::this_thread::yield();
      else
        std::this_thread::sleep_for(50us);
    } while (!ready.has_any() && !ready.is_over());
  }

  void side_by_side(const Plan& plan, const Stage& stage) {
    ReadySteps ready(stage, plan.pools);
    if (plan.is_on_team) {
      // OpenMP's idle threads would spin on these cores anyway. Resizing its team would end some.
#pragma omp parallel num_threads(std::max(threads_, stage.pools))
      if (omp_get_thread_num() < stage.pools) serve(stage, ready, omp_get_thread_num());
      return;
    }
    std::vector<PoolThread*> threads;
    for (int pool = 1; pool < stage.pools; ++pool) {
      bool is_sibling = pool >= plan.pools;
      const Numbers& cpus = is_sibling ? plan.sibling_cpus : plan.cpus;
      threads.push_back(&pool_threads.try_emplace({pool, is_sibling}, cpus).first->second);
    }
    std::vector<std::future<void>> others;
    for (int pool = 1; pool < stage.pools; ++pool)
      others.push_back(threads[pool - 1]->start([&, pool] { serve(stage, ready, pool); }));
    serve(stage, ready, 0);
    for (auto& other : others) other.wait();
  }
};

Graph& graph_at(int64_t address) { return *reinterpret_cast<Graph*>(address); }

c10::OperatorHandle operator_named(const std::string& full) {
  auto dot = std::min(full.find('.'), full.size());
  auto overload = full.substr(std::min(dot + 1, full.size()));
  return c10::Dispatcher::singleton().findSchemaOrThrow(full.substr(0, dot).c_str(),
                                                        overload.c_str());
}

int64_t new_graph(int64_t slots, Numbers outputs) {
  return reinterpret_cast<int64_t>(new Graph{Program(slots, std::move(outputs))});
}

void add_step(int64_t graph, std::string name, c10::IValue arguments, Numbers results,
              c10::IValue reuses) {
  Step step{.results = std::move(results)};
  if (!name.empty()) step.call = operator_named(name);
  for (const auto& one : arguments.toTupleRef().elements())
    step.arguments.push_back(
        argument_of(one, step.call->schema().arguments().at(step.arguments.size())));
  for (const auto& one : reuses.toTupleRef().elements()) {
    const auto& parts = one.toTupleRef().elements();
    auto overload = operator_named(parts[0].toStringRef());
    bool takes_out = overload.schema().arguments().size() > step.arguments.size();
    step.reuses.push_back({overload, parts[1].toInt(), takes_out});
  }
  graph_at(graph).program.add(std::move(step));
}

int64_t add_plan(int64_t graph, int64_t pools, bool is_on_team, Numbers cpus,
                 Numbers sibling_cpus) {
  auto& plans = graph_at(graph).plans;
  plans.push_back({int(pools), is_on_team, std::move(cpus), std::move(sibling_cpus)});
  return plans.size() - 1;
}

// To the latest plan. Each edge leads from `before` to `behind`, which are places in these lists.
void add_stage(int64_t graph, Numbers steps, Numbers pools, Numbers threads, Numbers before,
               Numbers behind) {
  Stage stage;
  for (size_t place = 0; place < steps.size(); ++place) {
    stage.tasks.push_back({steps[place], pools[place], threads[place]});
    stage.pools = std::max<int>(stage.pools, pools[place] + 1);
  }
  for (size_t edge = 0; edge < before.size(); ++edge) {
    stage.tasks[before[edge]].unblocks.push_back(behind[edge]);
    ++stage.tasks[behind[edge]].needs;
  }
  graph_at(graph).plans.back().stages.push_back(std::move(stage));
}

// Without a plan, it runs in order and times each step. It gives nothing after an interrupt.
std::optional<c10::List<std::optional<at::Tensor>>> run(int64_t address,
                                                        std::optional<int64_t> plan) {
  Graph& graph = graph_at(address);
  Run call(graph.program);
  try {
    if (plan)
      call.planned(graph.plans.at(*plan));
    else
      call.timed(graph.milliseconds);
  } catch (...) {
    if (!interruption[0]) throw;
    return std::nullopt;
  }
  return graph.program.outputs();
}

}  // namespace

TORCH_LIBRARY(dlprof_executor, library) {
  library.def("new_graph", new_graph);
  library.def("delete_graph", [](int64_t graph) { delete &graph_at(graph); });
  library.def("add_step(int graph, str name, Any arguments, int[] results, Any reuses) -> ()",
              add_step);
  library.def("add_plan", add_plan);
  library.def("add_stage", add_stage);
  library.def("load",
              [](int64_t graph, at::TensorList inputs) { graph_at(graph).program.load(inputs); });
  library.def("run", run);
  library.def("milliseconds", [](int64_t graph) { return graph_at(graph).milliseconds; });
  library.def("retire_threads", [] { pool_threads.clear(); });
  library.def("type_number(ScalarType type) -> int",
              [](at::ScalarType type) { return int64_t(type); });
}

}  // namespace dlprof

// ctypes raises whatever error is set when this returns.
extern "C" __attribute__((visibility("default"))) void dlprof_raise_interruption() {
  auto& parts = dlprof::interruption;
  PyErr_Restore(std::exchange(parts[0], nullptr), parts[1], parts[2]);
}
