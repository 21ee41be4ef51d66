// Intrusive reference counting: one allocation per object and one word per handle.
// Different handles to one object may be used from different threads.
#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <utility>

#include <tensorcall/detail/export.h>
#include <tensorcall/detail/recycled.h>

namespace tensorcall::detail {

class TENSORCALL_API Counted : public Recycled {
 public:
  Counted() = default;
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  virtual ~Counted() = default;

  // Relaxed: a new reference comes from an existing one, which already orders it.
  void retain() const noexcept { references_.fetch_add(1, std::memory_order_relaxed); }

  // The last holder must see every other holder's writes. A sole holder skips the locked instruction.
  void release() const noexcept {
    if (unique() || references_.fetch_sub(1, std::memory_order_acq_rel) == 1) destroy();
  }

  std::uint32_t use_count() const noexcept { return references_.load(std::memory_order_acquire); }
  bool unique() const noexcept { return use_count() == 1; }

 private:
  void destroy() const noexcept;

  mutable std::atomic<std::uint32_t> references_{1};
};

template <class T>
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) noexcept : object_(other.object_) {
    if (object_) object_->retain();
  }
  Ref(Ref&& other) noexcept : object_(other.leak()) {}
  template <std::derived_from<T> U>
  Ref(Ref<U> other) noexcept : object_(other.leak()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_) object_->release();
  }

  // Takes over a reference that the caller holds.
  static Ref adopt(T* object) noexcept {
    Ref ref;
    ref.object_ = object;
    return ref;
  }

  // Adds a reference.
  static Ref to(T& object) noexcept {
    object.retain();
    return adopt(&object);
  }

  // Hands the reference to the caller.
  T* leak() noexcept { return std::exchange(object_, nullptr); }

  T* get() const noexcept { return object_; }
  T* operator->() const noexcept { return object_; }
  T& operator*() const noexcept { return *object_; }
  explicit operator bool() const noexcept { return object_ != nullptr; }

 private:
  T* object_ = nullptr;
};

template <class T, class... Args>
Ref<T> make_ref(Args&&... args) {
  return Ref<T>::adopt(new T(std::forward<Args>(args)...));
}

}  // namespace tensorcall::detail
