// A key-value store that every member of a group can reach, such as PyTorch's. Through it the members find
// rank 0 without being told a host or a port.
#pragma once

#include <optional>
#include <string>

#include <tensorcall/detail/export.h>

namespace tensorcall {

// Called only on the thread that is in `join`. Whatever a call throws, `join` throws.
class TENSORCALL_API Store {
 public:
  virtual ~Store() = default;

  // Replaces any value that the key had. Keys and values are printable ASCII, and hold no secret.
  virtual void set(const std::string& key, const std::string& value) = 0;
  // Returns nothing if the key is not set. It never waits for the key.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

}  // namespace tensorcall
