// Values to files and back, in the format of torch.save; see docs/files.md. Any thread may call these.
//
// Both throw SerializationError, and std::filesystem::filesystem_error for what the system refuses. Its
// code is EINTR if a core::Interruption ended the work.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <tensorcall/value.h>

namespace tensorcall::serde {

// For an error message.
std::string escaped_path(const std::filesystem::path& path);

// If it throws, the file system is as it was.
void save_file(const Value& value, const std::filesystem::path& path);

// The memory of a record that several tensors are views of.
struct SharedRecord {
  Buffer stored;
  // The same, or for negated views a negated copy, since a Value has no lazy negation.
  Buffer viewed;
};

struct Loaded {
  // The attributes of its tensors are in their annotations.
  Value value;
  std::vector<SharedRecord> shared_records;
};

// With `map`, tensors lie in a private mapping of the file wherever their records allow it.
Loaded load_file(const std::filesystem::path& path, bool map);

}  // namespace tensorcall::serde
