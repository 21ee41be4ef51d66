// A new file that takes the place of its path all at once, or not at all.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <optional>

#include "core/os/system.h"
#include "serde/bytes/byte_io.h"

namespace tensorcall::serde::file {

class Output {
 public:
  // Follows symbolic links, and creates a temporary file beside where they end. It has no name where the file
  // system allows that, so that a process that is killed leaves nothing.
  explicit Output(const std::filesystem::path& path);
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  // Removes that file, unless it was committed.
  ~Output();

  std::uint64_t free_bytes() const;
  void write(std::uint64_t offset, ByteSpan bytes);
  // Returns once the file is on the disk under its name.
  void commit();

 private:
  void open_temporary(mode_t mode);
  // Returns false if that name is taken.
  bool link_as(const std::filesystem::path& name) const;

  std::filesystem::path target_;
  // Empty while the file has no temporary name.
  std::filesystem::path temporary_;
  std::optional<struct stat> replaced_;
  core::Descriptor file_;
  // The disk has been told to write everything before this.
  std::uint64_t started_ = 0;
};

}  // namespace tensorcall::serde::file
