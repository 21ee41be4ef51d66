#include "serde/file/file.h"

#include <string>

#include <tensorcall/file.h>

#include "serde/file/archive_reader.h"
#include "serde/file/archive_writer.h"
#include "serde/file/index_reader.h"
#include "serde/file/index_writer.h"
#include "serde/torch_writer.h"

namespace tensorcall::serde {
namespace {

void write_archive(const Value& value, const std::filesystem::path& path) {
  const file::Index index = file::write_index(value);
  file::Output output(path);
  file::ArchiveWriter archive(output);
  archive.add("archive/data.pkl", index.pickle);
  archive.add("archive/byteorder", bytes_of("little"));
  if (!index.types.empty()) archive.add("archive/.tensorcall/types", index.types);
  for (std::size_t i = 0; i != index.tensors.size(); ++i) archive.add(RecordName(i).path(), index.tensors[i]);
  archive.add("archive/version", bytes_of("3\n"));
  archive.finish();
  output.commit();
}

Loaded read_archive(const std::filesystem::path& path, bool map) {
  const file::Input input(path);
  file::ArchiveReader archive(input, map);
  const std::optional<Buffer> order = archive.metadata("byteorder");
  if (order && chars_of(order->bytes()) != "little")
    refuse("it is from a big-endian machine: convert it with torch.load and torch.save");
  return file::read_index(archive);
}

// The parts that files share with the wire speak of a message, and of limits that an agent can set.
std::string for_a_file(std::string reason) {
  using namespace std::string_view_literals;
  for (const auto& [wire, file] : {std::pair{"the message exceeds Limits::"sv, "it exceeds the limit "sv},
                                   std::pair{"the message is truncated"sv, "it is damaged"sv}}) {
    if (reason.starts_with(wire)) reason.replace(0, wire.size(), file);
  }
  return reason;
}

}  // namespace

void save_file(const Value& value, const std::filesystem::path& path) {
  try {
    write_archive(value, path);
  } catch (const SerializationError& error) {
    refuse("cannot save '{}': {}", path.native(), error.what());
  } catch (const std::system_error& error) {
    throw std::filesystem::filesystem_error("cannot save", path, error.code());
  }
}

Loaded load_file(const std::filesystem::path& path, bool map) {
  // Tensors and Values check what they are given, and here it comes from the file.
  try {
    return read_archive(path, map);
  } catch (const SerializationError& error) {
    refuse("cannot load '{}': {}", path.native(), for_a_file(error.what()));
  } catch (const UsageError& error) {
    refuse("cannot load '{}': it is malformed: {}", path.native(), error.what());
  } catch (const TypeError& error) {
    refuse("cannot load '{}': it is malformed: {}", path.native(), error.what());
  } catch (const std::system_error& error) {
    throw std::filesystem::filesystem_error("cannot load", path, error.code());
  }
}

}  // namespace tensorcall::serde

void tensorcall::save(const Value& value, const std::filesystem::path& path) {
  serde::save_file(value, path);
}

tensorcall::Value tensorcall::load(const std::filesystem::path& path) {
  return serde::load_file(path, false).value;
}
