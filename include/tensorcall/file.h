// Values to files and back, in the format of torch.save. Any thread may call these.
//
// Both throw SerializationError, and std::filesystem::filesystem_error for what the system refuses.
#pragma once

#include <filesystem>

#include <tensorcall/detail/export.h>
#include <tensorcall/value.h>

namespace tensorcall {

// Writes plain data and CPU tensors. The file is replaced all at once, and stays as it was if this throws.
TENSORCALL_API void save(const Value& value, const std::filesystem::path& path);

// Reads what `save` or torch.save wrote. It checks the checksums, and runs no code.
TENSORCALL_API Value load(const std::filesystem::path& path);

}  // namespace tensorcall
