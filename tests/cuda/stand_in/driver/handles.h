// The objects behind one kind of handle. Handles are never reused, so a stale one is always noticed.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "entry.h"

namespace stand_in {

// Shared by all kinds, and above the values that name the default streams.
inline std::uintptr_t last_handle = 0x1000;

template <class Handle, class Object>
class Handles {
 public:
  Handle add(Object object) {
    last_handle += 16;
    const auto handle = (Handle)last_handle;  // Some handles are pointers, and some are integers.
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  Object& operator[](Handle handle) {
    require(handle != Handle{}, CUDA_ERROR_INVALID_HANDLE, "the handle is null");
    const auto found = objects_.find(handle);
    insist(found != objects_.end(), "the handle was destroyed, or never existed");
    return found->second;
  }

  void remove(Handle handle) {
    (*this)[handle];
    objects_.erase(handle);
  }

 private:
  std::map<Handle, Object> objects_;
};

}  // namespace stand_in
