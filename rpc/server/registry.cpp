#include "rpc/server/registry.h"

#include <fmt/core.h>

#include <tensorcall/detail/internal_functions.h>

#include "core/trace/text.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

using Role = detail::Handler::Role;

namespace {

Overload* overload_for(const Function& function, std::uint64_t class_id) noexcept {
  Overload* overload = function.overloads;
  while (overload != nullptr && overload->class_id != class_id) overload = overload->next;
  return overload;
}

// A method that was served alone can get its object as an argument, unless it shares its name with another.
Overload* direct_overload(const Function& function) noexcept {
  if (Overload* any = overload_for(function, 0)) return any;
  Overload* only = nullptr;
  for (Overload* each = function.overloads; each != nullptr; each = each->next) {
    if (each->is_plain && std::exchange(only, each) != nullptr) return nullptr;
  }
  return only;
}

void require_valid(const Batch& batch) {
  if (batch.max_size < 1)
    throw UsageError(fmt::format("a batch's max_size is {}, but must be at least 1", batch.max_size));
  if (batch.max_wait < Duration::zero() || batch.max_wait == kNoTimeout)
    throw UsageError("a batch's max_wait must be a finite time from zero up");
}

}  // namespace

Overload* Function::find(const Value& subject, bool is_for_method) const noexcept {
  if (subject.kind() == Value::Kind::object) {
    for (const std::uint64_t each : detail::ValueAccess::body<detail::ObjectBody>(subject).classes()) {
      if (Overload* method = overload_for(*this, each)) return method;
    }
  }
  return is_for_method ? nullptr : overload_for(*this, 0);
}

void Registry::add(std::string_view name, std::unique_ptr<detail::Handler> handler,
                   const ServeOptions& options) {
  if (name.empty()) throw UsageError("a served function needs a name");
  if (options.batch) require_valid(*options.batch);
  const std::uint64_t id = serde::function_id(name);
  const std::lock_guard lock(mutex_);
  if (Function* known = find(id)) {
    if (known->name == name) return add_overload(*known, std::move(handler), options);
    throw UsageError(fmt::format("'{}' and '{}' have the same 64-bit id: rename one",
                                 core::escaped_name(name), core::escaped_name(known->name)));
  }
  Function& function = *functions_.emplace_back(std::make_unique<Function>());
  function.name = name;
  function.id = id;
  function.index = functions_.size();
  function.is_internal = detail::is_internal(name);
  add_overload(function, std::move(handler), options);
  auto& bucket = buckets_[id % buckets_.size()];
  function.next = bucket.load(std::memory_order_relaxed);
  bucket.store(&function, std::memory_order_release);
}

// A method that was served alone, with options of its own, keeps those when its class is served.
void Registry::add_overload(Function& function, std::unique_ptr<detail::Handler> handler,
                            const ServeOptions& options) {
  const Role role = handler->role;
  const bool is_serial = options.serial || !options.turn.empty();
  const bool takes_objects_turn = is_serial || role == Role::method;
  Overload* same = overload_for(function, handler->class_id);
  if (same != nullptr && (role == Role::function || !same->is_plain))
    throw UsageError(fmt::format("'{}' is served already", core::escaped_name(function.name)));
  if (is_serial) function.turn = &turn_for(function, options);
  if (takes_objects_turn) function.is_by_object = true;
  if (same != nullptr) {
    if (takes_objects_turn) same->takes_objects_turn = true;
    return;
  }
  Overload& overload = *overloads_.emplace_back(std::make_unique<Overload>());
  overload.class_id = handler->class_id;
  overload.handler = std::move(handler);
  overload.mode = options.mode;
  overload.is_serial = is_serial;
  overload.is_plain = role == Role::function;
  overload.takes_objects_turn = takes_objects_turn;
  if (options.batch) overload.batcher = std::make_unique<Batcher>(overload, *options.batch);
  overload.next = function.overloads;
  function.overloads = &overload;
  function.direct = direct_overload(function);
}

// A request takes its place in its sender's order before its object's class is known.
Turn& Registry::turn_for(const Function& function, const ServeOptions& options) {
  const std::uint64_t id = options.turn.empty() ? function.id : ~serde::function_id(options.turn);
  if (const Turn* own = function.turn; own != nullptr && own->id != id) {
    throw UsageError(fmt::format("'{}' is served for another class with another turn: name the same one",
                                 core::escaped_name(function.name)));
  }
  return turns_.try_emplace(id, id).first->second;
}

std::string Registry::describe() const {
  constexpr std::size_t kMostListed = 20;
  const std::lock_guard lock(mutex_);
  std::string text = "It serves";
  std::size_t count = 0;
  for (const auto& function : functions_) {
    if (!function->name.starts_with("tensorcall:") && function->direct != nullptr && count++ < kMostListed)
      text += fmt::format("{} '{}'", count == 1 ? "" : ",", core::escaped_name(function->name));
  }
  if (count == 0) return "It serves nothing yet: call serve before join.";
  if (count > kMostListed) text += fmt::format(" and {} more", count - kMostListed);
  return text + ".";
}

void Registry::drop_handlers() {
  std::vector<std::unique_ptr<detail::Handler>> dropped;
  const std::lock_guard lock(mutex_);
  for (const auto& overload : overloads_) dropped.push_back(std::move(overload->handler));
}

}  // namespace tensorcall::rpc
