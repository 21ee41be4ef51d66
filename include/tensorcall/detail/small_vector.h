// A vector that keeps its first N elements inside itself, so that small messages allocate nothing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

namespace tensorcall::detail {

template <class T, std::size_t N>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  SmallVector() noexcept {}  // NOLINT(modernize-use-equals-default): `= default` would zero the room
  SmallVector(std::initializer_list<T> items) { append({items.begin(), items.size()}); }
  SmallVector(const SmallVector& other) { append(other); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) {
      clear();
      append(other);
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }
  ~SmallVector() { reset(); }

  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }
  T* begin() noexcept { return data_; }
  T* end() noexcept { return data_ + size_; }
  const T* begin() const noexcept { return data_; }
  const T* end() const noexcept { return data_ + size_; }
  T& operator[](std::size_t i) noexcept { return data_[i]; }
  const T& operator[](std::size_t i) const noexcept { return data_[i]; }
  T& back() noexcept { return data_[size_ - 1]; }
  const T& back() const noexcept { return data_[size_ - 1]; }

  void reserve(std::size_t capacity) {
    if (capacity > capacity_) [[unlikely]] {
      grow(std::max(capacity, 2 * capacity_));
    }
  }

  // New elements are default-initialised: numbers and bytes hold whatever was there.
  void resize(std::size_t size) {
    reserve(size);
    if (size > size_) {
      std::uninitialized_default_construct(end(), data_ + size);
    } else {
      std::destroy(data_ + size, end());
    }
    size_ = size;
  }

  // The arguments must not refer to elements of this vector.
  template <class... Args>
  T& emplace_back(Args&&... args) {
    reserve(size_ + 1);
    std::construct_at(end(), std::forward<Args>(args)...);
    return data_[size_++];
  }
  void push_back(T item) { emplace_back(std::move(item)); }
  void append(std::span<const T> items) {
    reserve(size_ + items.size());
    std::uninitialized_copy(items.begin(), items.end(), end());
    size_ += items.size();
  }

  void pop_back() noexcept { std::destroy_at(data_ + --size_); }
  void clear() noexcept {
    std::destroy(begin(), end());
    size_ = 0;
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  T* room() noexcept { return reinterpret_cast<T*>(room_); }

  [[gnu::noinline]] void grow(std::size_t capacity) {
    T* larger = std::allocator<T>().allocate(capacity);
    const std::size_t size = size_;
    std::uninitialized_move(begin(), end(), larger);
    reset();
    data_ = larger;
    size_ = size;
    capacity_ = capacity;
  }

  void reset() noexcept {
    clear();
    if (data_ != room()) std::allocator<T>().deallocate(data_, capacity_);
    data_ = room();
    capacity_ = N;
  }

  void take(SmallVector& other) noexcept {
    size_ = other.size_;
    if (other.data_ == other.room()) {
      // A frame's head moves several times in each call, and a copy of a fixed size needs no branch.
      if constexpr (std::is_same_v<T, std::byte>) {
        std::memcpy(room_, other.room_, sizeof room_);
      } else {
        std::uninitialized_move(other.begin(), other.end(), data_);
      }
      other.clear();
    } else {
      data_ = std::exchange(other.data_, other.room());
      capacity_ = std::exchange(other.capacity_, N);
      other.size_ = 0;
    }
  }

  T* data_ = room();
  std::size_t size_ = 0;
  std::size_t capacity_ = N;
  alignas(T) std::byte room_[sizeof(T[N])];
};

}  // namespace tensorcall::detail
