// A graph as boxed operator calls on numbered slots. It knows nothing of threads or order.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <vector>

namespace dlprof {

using Numbers = std::vector<int64_t>;
constexpr int64_t kNoSlot = -1;

// The numbers are those of `Kind` in scheduler/native_program.py.
enum class Kind { Constant, Default, Tensor, Tensors };

struct Argument {
  Kind kind;
  c10::IValue constant;
  Numbers slots;
  c10::TypePtr element;
};

// Another overload, which writes the result over an input that nobody needs any more.
struct Reuse {
  c10::OperatorHandle overload;
  int64_t slot;
  bool takes_out;
};

struct Step {
  std::optional<c10::OperatorHandle> call;
  std::vector<Argument> arguments;
  Numbers reads, results;
  std::vector<Reuse> reuses;
};

inline c10::IValue as_type(const c10::IValue& value, c10::TypePtr type) {
  if (value.isNone()) return value;
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (auto list = type->cast<c10::ListType>()) {
    c10::impl::GenericList items(list->getElementType());
    for (const auto& one : value.toTupleRef().elements())
      items.push_back(as_type(one, list->getElementType()));
    return items;
  }
  if (type->kind() == c10::TypeKind::TensorType)
    return at::native::wrapped_scalar_tensor(value.toScalar());
  if (type->kind() == c10::TypeKind::FloatType) return value.toScalar().toDouble();
  if (type->kind() == c10::TypeKind::BoolType) return value.toScalar().toBool();
  return value;
}

inline Argument argument_of(const c10::IValue& described, const c10::Argument& parameter) {
  const auto& parts = described.toTupleRef().elements();
  Argument made{static_cast<Kind>(parts[0].toInt())};
  if (made.kind == Kind::Constant)
    made.constant = as_type(parts[1], parameter.type());
  else if (made.kind == Kind::Default)
    made.constant = parameter.default_value().value();
  else
    for (const auto& slot : parts[1].toTupleRef().elements()) made.slots.push_back(slot.toInt());
  if (made.kind == Kind::Tensors) {
    auto type = parameter.type();
    if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    made.element = type->expect<c10::ListType>()->getElementType();
  }
  return made;
}

class Program {
 public:
  std::vector<Step> steps;

  Program(int64_t slots, Numbers outputs)
      : values_(slots), uses_left_(slots), uses_(slots), outputs_(std::move(outputs)) {
    count_uses(outputs_);
  }

  void add(Step step) {
    for (const auto& argument : step.arguments)
      for (auto slot : argument.slots)
        if (slot != kNoSlot) step.reads.push_back(slot);
    count_uses(step.reads);
    steps.push_back(std::move(step));
  }

  void load(at::TensorList inputs) {
    clear();
    for (size_t slot = 0; slot < uses_.size(); ++slot)
      uses_left_[slot].store(uses_[slot], std::memory_order_relaxed);
    for (size_t slot = 0; slot < inputs.size(); ++slot) {
      if (uses_[slot]) values_[slot] = inputs[slot];
      // Letting go of a tensor that Python knows takes its lock, which pays only for a large one.
      if (inputs[slot].numel() < kWorthFreeingEarly) held_.push_back(inputs[slot]);
    }
  }

  void run(size_t index, torch::jit::Stack& stack) {
    const Step& step = steps[index];
    if (!step.call) return;
    const Reuse* reuse = nullptr;
    for (const auto& one : step.reuses)
      if (!reuse && is_last_owner(one.slot)) reuse = &one;
    for (const auto& argument : step.arguments) stack.push_back(value_of(argument));
    if (reuse && reuse->takes_out) stack.emplace_back(values_[reuse->slot]);
    (reuse ? reuse->overload : *step.call).callBoxed(stack);
    auto result = step.results.begin();
    auto keep = [&](const c10::IValue& value) {
      if (result == step.results.end()) return;
      if (auto slot = *result++; uses_[slot] && value.isTensor()) values_[slot] = value.toTensor();
    };
    for (const auto& value : stack) {
      if (!value.isList())
        keep(value);
      else
        for (const auto& one : value.toListRef()) keep(one);
    }
    stack.clear();
    for (auto slot : step.reads)
      if (--uses_left_[slot] == 0) values_[slot].reset();
  }

  c10::List<std::optional<at::Tensor>> outputs() const {
    c10::List<std::optional<at::Tensor>> found;
    for (auto slot : outputs_) found.push_back(optional_at(slot));
    return found;
  }

  void clear() {
    for (auto& value : values_) value.reset();
    held_.clear();
  }

 private:
  static constexpr int64_t kWorthFreeingEarly = 1 << 18;
  std::vector<at::Tensor> values_, held_;
  std::vector<std::atomic<int>> uses_left_;
  std::vector<int> uses_;
  Numbers outputs_;

  void count_uses(const Numbers& slots) {
    for (auto slot : slots)
      if (slot != kNoSlot) ++uses_[slot];
  }

  bool is_last_owner(int64_t slot) const {
    const at::Tensor& value = values_[slot];
    return uses_left_[slot] == 1 && value.use_count() == 1 && value.has_storage() &&
           value.storage().use_count() == 1 && value.is_non_overlapping_and_dense();
  }

  std::optional<at::Tensor> optional_at(int64_t slot) const {
    if (slot == kNoSlot || !values_[slot].defined()) return std::nullopt;
    return values_[slot];
  }

  c10::IValue value_of(const Argument& argument) const {
    if (argument.kind == Kind::Tensor) return values_[argument.slots[0]];
    if (argument.kind != Kind::Tensors) return argument.constant;
    c10::impl::GenericList items(argument.element);
    items.reserve(argument.slots.size());
    for (auto slot : argument.slots) items.push_back(optional_at(slot));
    return items;
  }
};

}  // namespace dlprof
