// Finds and reads the records of a checkpoint, as torch.save wrote it or as any zip tool packed it again.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "serde/file/input.h"
#include "serde/zip/directory.h"

namespace tensorcall::serde::file {

// Throws SerializationError. Names are relative to the folder that holds data.pkl.
class ArchiveReader {
 public:
  // For any other kind of file, the error says what it is.
  ArchiveReader(const Input& input, bool map);

  // A private copy of a record that will be parsed, if there is one.
  std::optional<Buffer> metadata(std::string_view name);
  // The record of a storage, which must have that size. It is the same memory each time.
  Buffer storage(std::string_view key, std::uint64_t size);

 private:
  struct Record {
    zip::Entry entry;
    // Where the next record or the directory starts.
    std::uint64_t limit;
    std::optional<Buffer> storage;
  };

  void read_directory();
  void find_checkpoint();
  void check_expansion() const;
  Record* find(std::string_view name);
  std::uint64_t data_offset(const Record& record) const;
  Buffer read(const zip::Entry& entry, std::uint64_t offset) const;
  Buffer inflate(const zip::Entry& entry, std::uint64_t offset) const;

  const Input& input_;
  Buffer mapping_;
  // The records' paths point into this.
  Buffer directory_;
  std::vector<Record> records_;
  std::map<std::string_view, Record*> by_name_;
};

}  // namespace tensorcall::serde::file
