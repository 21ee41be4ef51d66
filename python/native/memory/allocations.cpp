#include "python/native/memory/allocations.h"

#include <pthread.h>

#include <map>
#include <mutex>
#include <optional>

#include <tensorcall/detail/value_access.h>

namespace tensorcall::python {
namespace {

// CUDA gives the host and all GPUs one address space.
class Registry {
 public:
  // Never destroyed, since tensors may outlive the interpreter.
  static Registry& instance() {
    static auto& registry = *new Registry;
    return registry;
  }

  void add(const Buffer& memory) {
    const std::lock_guard lock(mutex_);
    by_end_.emplace(end_of(memory), &memory);
  }

  void remove(const Buffer& memory) noexcept {
    const std::lock_guard lock(mutex_);
    by_end_.erase(end_of(memory));
  }

  std::optional<Buffer> find(const Buffer& part) {
    const std::lock_guard lock(mutex_);
    const auto found = by_end_.lower_bound(end_of(part));
    if (found == by_end_.end() || std::less()(part.data(), found->second->data())) return std::nullopt;
    return found->second->slice(static_cast<std::size_t>(part.data() - found->second->data()), part.size());
  }

 private:
  // A child frees tensors too.
  Registry() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    ::pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static const std::byte* end_of(const Buffer& buffer) noexcept { return buffer.data() + buffer.size(); }

  std::mutex mutex_;
  std::map<const std::byte*, const Buffer*> by_end_;
};

class Allocation final : public detail::Storage {
 public:
  explicit Allocation(Buffer memory) : memory_(std::move(memory)) { Registry::instance().add(memory_); }
  ~Allocation() override { Registry::instance().remove(memory_); }

  bool can_be_given() const noexcept override { return false; }

 private:
  const Buffer memory_;
};

}  // namespace

Buffer register_allocation(Buffer memory) {
  if (memory.size() == 0) return memory;
  return {memory.data(), memory.size(), detail::make_ref<Allocation>(memory), memory.device()};
}

std::optional<Buffer> allocation_of(const Buffer& part) { return Registry::instance().find(part); }

std::optional<Value> on_own_memory(const Value& tensor) {
  const detail::TensorBody& view = detail::ValueAccess::tensor(tensor);
  std::optional<Buffer> memory = view.numel != 0 ? allocation_of(view.buffer) : std::nullopt;
  return memory ? std::optional(with_memory(view, std::move(*memory))) : std::nullopt;
}

Value with_memory(const detail::TensorBody& view, Buffer memory) {
  auto body = detail::make_ref<detail::TensorBody>(std::move(memory), view.dtype, view.shape, view.strides,
                                                   view.traits);
  body->layout = view.layout;
  return detail::ValueAccess::make(Value::Kind::tensor, std::move(body));
}

}  // namespace tensorcall::python
