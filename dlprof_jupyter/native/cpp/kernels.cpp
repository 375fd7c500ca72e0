// Faster kernels for some of torch's operators: under names of their own, or in the place of
// torch's.
#include <ATen/ops/clone_native.h>

#include "attention.h"
#include "batch_norm.h"
#include "coin_tosses.h"
#include "convolutions.h"
#include "gradients.h"
#include "pooling.h"
#include "products.h"
#include "relu_gradient.h"

namespace dlprof {
namespace {

Tensor clone(const Tensor& source, std::optional<at::MemoryFormat> layout) {
  const Tensor copy = layout ? transposed_copy(source, *layout) : Tensor();
  return copy.defined() ? copy : at::native::clone(source, layout);
}

void take_over(bool is_on) {
  // Never destroyed, since the dispatcher may go first at exit.
  static auto &dense = *new std::optional<torch::Library>,
              &sparse = *new std::optional<torch::Library>;
  if (is_on == dense.has_value()) return;
  if (!is_on) return dense.reset(), sparse.reset();
  // The dispatcher warns of any kernel that replaces another.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  dense.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  dense->impl("mm", TORCH_FN(mm));
  dense->impl("bmm", TORCH_FN(bmm));
  dense->impl("addmm", TORCH_FN(addmm));
  dense->impl("mm.out", TORCH_FN(mm_into));
  dense->impl("addmm.out", TORCH_FN(addmm_into));
  dense->impl("convolution", TORCH_FN(convolution));
  dense->impl("convolution_backward", TORCH_FN(convolution_backward));
  dense->impl("native_batch_norm", TORCH_FN(batch_norm));
  dense->impl("native_batch_norm_backward", TORCH_FN(batch_norm_backward));
  dense->impl("max_pool2d_with_indices", TORCH_FN(max_pool));
  dense->impl("avg_pool2d", TORCH_FN(average_pool));
  dense->impl("avg_pool2d_backward", TORCH_FN(average_pool_backward));
  dense->impl("threshold_backward", TORCH_FN(threshold_backward));
  dense->impl("clone", TORCH_FN(clone));
  dense->impl("_foreach_norm.Scalar", TORCH_FN(foreach_norm));
  if (attends_like_torch()) {
    dense->impl("_scaled_dot_product_flash_attention_for_cpu", TORCH_FN(attend));
    dense->impl("_scaled_dot_product_flash_attention_for_cpu_backward", TORCH_FN(attend_backward));
  }
  if (tosses_like_torch()) dense->impl("bernoulli_.float", TORCH_FN(bernoulli_));
  sparse.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::SparseCPU, __FILE__, __LINE__);
  sparse->impl("add_.Tensor", TORCH_FN(add_sparse_));
}

}  // namespace

TORCH_LIBRARY(dlprof_kernels, library) {
  library.def("mm", TORCH_FN(mm));
  library.def("bmm", TORCH_FN(bmm));
  library.def("addmm(Tensor bias, Tensor a, Tensor b, Scalar beta=1, Scalar alpha=1) -> Tensor",
              TORCH_FN(addmm));
  library.def("convolution", TORCH_FN(convolution));
  library.def("convolution_backward", TORCH_FN(convolution_backward));
  library.def("take_over", take_over);
  library.def("force_way", [](int64_t way) { tuner.forced = way; });
}

}  // namespace dlprof
