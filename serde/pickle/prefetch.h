// Thousands of tensors outgrow the cache, and an encoder does too much with each for the processor to reach
// the next one early. So encoders ask for a tensor's memory some items before they need it.
#pragma once

#include <cstddef>

#include <tensorcall/tensor.h>

namespace tensorcall::serde {

// In items. A description is asked for at twice this distance, since it says where the rest lies.
inline constexpr std::size_t kPrefetchDistance = 8;

// Always inlined, because GCC takes a function that only prefetches to have no effect, and drops the call.
[[gnu::always_inline]] inline void prefetch_description(const detail::TensorBody& tensor) noexcept {
  const auto* bytes = reinterpret_cast<const char*>(&tensor);
  for (std::size_t at = 0; at < sizeof tensor; at += 64) __builtin_prefetch(bytes + at);
}

// The processor follows by itself through the elements of a longer tensor.
[[gnu::always_inline]] inline void prefetch_elements(const detail::TensorBody& tensor) noexcept {
  for (std::size_t at = 0; at < tensor.nbytes && at < 256; at += 64) __builtin_prefetch(tensor.data + at);
}

}  // namespace tensorcall::serde
