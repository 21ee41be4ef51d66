// The store behind `rendezvous_file`. It keeps only the key that was set last, so a writer replaces the whole
// file by renaming, and needs no lock: both work on NFS. Failures throw JoinError.
#pragma once

#include <filesystem>

#include <tensorcall/store.h>

namespace tensorcall::agents {

class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path path) : path_(std::move(path)) {}

  // Neither touches a file that has some other content.
  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  const std::filesystem::path path_;
};

}  // namespace tensorcall::agents
