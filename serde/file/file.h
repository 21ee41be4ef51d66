// Values to files and back, in the format of torch.save; see docs/files.md. Any thread may call these.
//
// Both throw SerializationError, and std::filesystem::filesystem_error for what the system refuses. Its
// code is EINTR if a core::Interruption ended the work.
#pragma once

#include <filesystem>
#include <vector>

#include <tensorcall/value.h>

namespace tensorcall::serde {

// If it throws, the file system is as it was.
void save_file(const Value& value, const std::filesystem::path& path);

struct Loaded {
  Value value;
  // A Value has no room for the attributes of a Python tensor. These are (tensor, dict), for those that had
  // any.
  std::vector<Value> attributes;
};

// With `map`, tensors lie in a private mapping of the file wherever their records allow it.
Loaded load_file(const std::filesystem::path& path, bool map);

}  // namespace tensorcall::serde
