// The names of the tags, which are also their names in a pickle and in the Python package.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include <tensorcall/detail/value_access.h>

namespace tensorcall::core {

inline constexpr std::array<std::string_view, 14> kTagNames = {
    "",           "keywords",    "pickled_arguments", "pickled", "counter",   "numpy_array",
    "torch_size", "torch_dtype", "torch_device",      "sparse",  "quantized", "standard",
    "actor",      "stack"};

constexpr std::string_view name_of(detail::Tag tag) noexcept {
  return kTagNames[static_cast<std::size_t>(tag)];
}

// Tag::none for an unknown name.
constexpr detail::Tag find_tag(std::string_view name) noexcept {
  const auto* found = std::find(kTagNames.begin(), kTagNames.end(), name);
  return found == kTagNames.end() ? detail::Tag::none : static_cast<detail::Tag>(found - kTagNames.begin());
}

}  // namespace tensorcall::core
