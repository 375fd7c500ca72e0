// Dropout's mask. It holds the very numbers that torch's Mersenne twister would give, made in
// vectors.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_native.h>
#include <ATen/ops/empty_cpu_dispatch.h>

#include <bit>

#include "tensors.h"
#include "vectors.h"

namespace dlprof {
namespace {

template <typename Word>
DLPROF_INLINE Word words_at(const uint32_t* from) {
  Word words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

// The constants are those of MT19937 (Matsumoto and Nishimura, 1998).
template <typename Word>
DLPROF_INLINE void twist(uint32_t* own, const uint32_t* next, const uint32_t* far) {
  const Word joined = (words_at<Word>(own) & 0x80000000) | (words_at<Word>(next) & 0x7fffffff);
  const Word made = words_at<Word>(far) ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0df);
  std::memcpy(own, &made, sizeof made);
}

constexpr int kState = 624, kFar = 397;

void advance(uint32_t* state) {
  for (auto [at, end, offset] :
       {std::array{0, kState - kFar, kFar}, {kState - kFar, kState - 1, kFar - kState}}) {
    for (; at + kLanes <= end; at += kLanes)
      twist<Words>(state + at, state + at + 1, state + at + offset);
    for (; at < end; ++at) twist<uint32_t>(state + at, state + at + 1, state + at + offset);
  }
  twist<uint32_t>(state + kState - 1, state, state + kFar - 1);
}

// Writes up to a vector beyond `count`.
void draw(at::mt19937_data_pod& engine, uint32_t* words, int64_t count) {
  for (int64_t done = 0; done < count;) {
    if (engine.left_ == 1)
      advance(engine.state_.data()), engine.left_ = kState + 1, engine.next_ = 0;
    const int64_t taken = std::min<int64_t>(engine.left_ - 1, count - done);
    std::copy_n(engine.state_.data() + engine.next_, taken, words + done);
    engine.left_ -= taken, engine.next_ += taken, done += taken;
  }
  for (int64_t at = 0; at < count; at += kLanes) {
    Words some = words_at<Words>(words + at);
    some ^= some >> 11;
    some ^= (some << 7) & 0x9d2c5680;
    some ^= (some << 15) & 0xefc60000;
    some ^= some >> 18;
    std::memcpy(words + at, &some, sizeof some);
  }
}

// torch takes two words for each toss, and compares their last 53 bits with the chance.
template <typename Bits>
void toss(Bits* results, Bits one, int64_t count, double chance, at::CPUGeneratorImpl& generator) {
  constexpr int64_t kAtOnce = 1024;
  const int64_t limit = std::ceil(std::ldexp(chance, 53));
  using Pairs = int64_t __attribute__((vector_size(sizeof(Words))));
  typedef Bits Outcomes __attribute__((vector_size(kLanes / 2 * sizeof(Bits))));
  std::lock_guard lock(generator.mutex_);
  at::mt19937 twister = generator.engine();
  at::mt19937_data_pod engine = twister.data();
  uint32_t words[2 * kAtOnce + kLanes] = {};
  for (; count > 0; count -= kAtOnce, results += kAtOnce) {
    const int64_t some = std::min(count, kAtOnce);
    draw(engine, words, 2 * some);
    for_vectors(0, 2 * some, [&](int64_t at, int64_t count) {
      const Pairs pairs = words_at<Pairs>(words + at);
      const Pairs drawn = (pairs & 0x1fffff) << 32 | (pairs >> 32 & 0xffffffff);
      const Outcomes made = __builtin_convertvector(drawn < limit, Outcomes) & one;
      std::memcpy(results + at / 2, &made, count / 2 * sizeof(Bits));
    });
  }
  twister.set_data(engine);
  generator.set_engine(twister);
}

Tensor& bernoulli_(Tensor& mask, double chance, std::optional<at::Generator> given) {
  const at::Generator& generator =
      given && given->defined() ? *given : at::detail::getDefaultCPUGenerator();
  auto* source = dynamic_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
  const auto type = mask.scalar_type();
  // torch fills a mask in the order in which it is stored.
  if (!source || !mask.is_non_overlapping_and_dense() || mask.numel() < 256 ||
      !(chance >= 0 && chance <= 1))
    return at::native::bernoulli_(mask, chance, given);
  if (type == at::kFloat)
    toss(writable<uint32_t>(mask), std::bit_cast<uint32_t>(1.f), mask.numel(), chance, *source);
  else if (type == at::kBFloat16)
    toss(writable<uint16_t>(mask), at::BFloat16(1.f).x, mask.numel(), chance, *source);
  else if (type == at::kBool)
    toss(writable<uint8_t>(mask), uint8_t(1), mask.numel(), chance, *source);
  else
    at::native::bernoulli_(mask, chance, given);
  return mask;
}

// Some builds of torch draw their masks from MKL instead.
bool tosses_like_torch() {
  at::Generator ours = at::detail::createCPUGenerator(1),
                torchs = at::detail::createCPUGenerator(1);
  Tensor first = at::cpu::empty({25, 40}, at::kFloat).t(), second = first.clone();
  return bernoulli_(first, 0.3, ours).equal(at::native::bernoulli_(second, 0.3, torchs)) &&
         ours.get_state().equal(torchs.get_state());
}

}  // namespace
}  // namespace dlprof
