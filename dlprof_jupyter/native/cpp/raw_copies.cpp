// Constructors such as torch.FloatTensor(x) and torch.tensor(x) ask no __torch_function__, but they
// do call an operator on x. A flag on x makes those operators call `prepare` first.
// A kernel in Python cannot do this: its result would already have a Python object, of a fixed
// class.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "tensors.h"

namespace dlprof {
namespace {

// It lies above autograd, and torch uses it for nothing but its own tests.
constexpr auto kFlag = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

struct Keys : c10::TensorImpl {
  static constexpr auto of = &Keys::key_set_;
};

void prepared(const c10::OperatorHandle& called, c10::DispatchKeySet keys, c10::Stack* stack) {
  static const auto prepare = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow("dlprof_raw_copies::prepare", "")
                                  .typed<void(const Tensor&)>();
  // Otherwise it is our own code that runs the operator.
  if (at::impl::PythonTorchFunctionTLS::get_disabled_state() == at::impl::ENABLED)
    for (size_t back = 1; back <= called.schema().arguments().size(); ++back)
      if (const auto& given = stack->end()[-back]; given.isTensor())
        if (given.toTensor().key_set().has(kFlag)) prepare.call(given.toTensor());
  called.redispatchBoxed(keys.remove(kFlag), stack);
}

}  // namespace

TORCH_LIBRARY(dlprof_raw_copies, library) { library.def("prepare(Tensor flagged) -> ()"); }

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericWrapper, library) {
  // The last is what `y.data = x` asks.
  for (auto name : {"alias", "detach", "clone", "to.device", "to.dtype", "to.dtype_layout",
                    "_has_compatible_shallow_copy_type"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<prepared>());
}

extern "C" __attribute__((visibility("default"))) void set_flag(c10::TensorImpl* tensor,
                                                                bool is_on) {
  c10::DispatchKeySet& keys = tensor->*Keys::of;
  keys = is_on ? keys.add(kFlag) : keys.remove(kFlag);
}

}  // namespace dlprof
