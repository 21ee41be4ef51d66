#include "rpc/server/registry.h"

#include <fmt/core.h>

#include <tensorcall/detail/internal_functions.h>

#include "core/trace/text.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

void Registry::add(std::string_view name, std::unique_ptr<detail::Handler> handler,
                   const ServeOptions& options) {
  if (name.empty()) throw UsageError("a served function needs a name");
  const std::uint64_t id = serde::function_id(name);
  const std::lock_guard lock(mutex_);
  if (const Function* other = find(id)) {
    const std::string shown = core::escaped_name(name);
    if (other->name == name) throw UsageError(fmt::format("'{}' is served already", shown));
    throw UsageError(fmt::format("'{}' and '{}' have the same 64-bit id: rename one", shown,
                                 core::escaped_name(other->name)));
  }
  Function& function = *functions_.emplace_back(std::make_unique<Function>());
  function.name = name;
  function.id = id;
  function.index = functions_.size();
  function.handler = std::move(handler);
  function.options = options;
  function.is_internal = detail::is_internal(name);
  auto& bucket = buckets_[id % buckets_.size()];
  function.next = bucket.load(std::memory_order_relaxed);
  bucket.store(&function, std::memory_order_release);
}

std::string Registry::describe() const {
  constexpr std::size_t kMostListed = 20;
  const std::lock_guard lock(mutex_);
  std::string text = "It serves";
  std::size_t count = 0;
  for (const auto& function : functions_) {
    if (!function->name.starts_with("tensorcall:") && count++ < kMostListed)
      text += fmt::format("{} '{}'", count == 1 ? "" : ",", core::escaped_name(function->name));
  }
  if (count == 0) return "It serves nothing yet: call serve before join.";
  if (count > kMostListed) text += fmt::format(" and {} more", count - kMostListed);
  return text + ".";
}

void Registry::drop_handlers() {
  std::vector<std::unique_ptr<detail::Handler>> dropped;
  const std::lock_guard lock(mutex_);
  for (const auto& function : functions_) dropped.push_back(std::move(function->handler));
}

}  // namespace tensorcall::rpc
