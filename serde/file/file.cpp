#include "serde/file/file.h"

#include <climits>
#include <new>
#include <string>

#include <tensorcall/file.h>

#include "core/trace/text.h"
#include "serde/file/archive_reader.h"
#include "serde/file/archive_writer.h"
#include "serde/file/data_pkl_reader.h"
#include "serde/file/data_pkl_writer.h"
#include "serde/torch/data_pkl_writer.h"

namespace tensorcall::serde {
namespace {

// The system would take the path to end there.
void require_no_nul(const std::filesystem::path& path) {
  if (path.native().find('\0') != std::string::npos) refuse("a path cannot have a NUL character");
}

// A broadcast array of a few bytes is written out in full, and could fill any disk.
void require_room(std::span<const file::Record> records, const file::Output& output) {
  std::uint64_t needed = 0;
  for (const file::Record& record : records) {
    if (record.gathered != nullptr && record.size() > record.gathered->buffer.size())
      needed = saturating_add(needed, record.size());
  }
  if (needed == 0) return;
  if (const std::uint64_t room = output.free_bytes(); needed > room) {
    refuse(
        "its broadcast arrays take {} bytes in full, and the disk has {} free: save what they are views of",
        needed, room);
  }
}

void write_archive(const Value& value, const std::filesystem::path& path) {
  require_no_nul(path);
  const file::DataPkl data_pkl = file::write_data_pkl(value);
  const std::span<const file::Record> records = data_pkl.records.all();
  file::Output output(path);
  require_room(records, output);
  file::ArchiveWriter archive(output);
  archive.add("archive/data.pkl", data_pkl.pickle);
  archive.add("archive/byteorder", bytes_of("little"));
  if (!data_pkl.types.empty()) archive.add("archive/.tensorcall/types", data_pkl.types);
  for (std::size_t i = 0; i != records.size(); ++i) archive.add(RecordName(i).path(), records[i]);
  archive.add("archive/version", bytes_of("3\n"));
  archive.finish();
  output.commit();
}

Loaded read_archive(const std::filesystem::path& path, bool map) {
  require_no_nul(path);
  const file::Input input(path);
  file::ArchiveReader archive(input, map);
  const std::optional<Buffer> order = archive.metadata("byteorder");
  if (order && chars_of(order->bytes()) != "little")
    refuse("it is from a big-endian machine: convert it with torch.load and torch.save");
  return file::read_data_pkl(archive);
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

std::string escaped_path(const std::filesystem::path& path) {
  return core::escaped_name(path.native(), PATH_MAX);
}

void save_file(const Value& value, const std::filesystem::path& path) {
  try {
    write_archive(value, path);
  } catch (const SerializationError& error) {
    refuse("cannot save '{}': {}", escaped_path(path), error.what());
  } catch (const std::system_error& error) {
    throw std::filesystem::filesystem_error("cannot save", path, error.code());
  } catch (const std::bad_alloc&) {
    refuse("cannot save '{}': there is not enough memory to describe it", escaped_path(path));
  }
}

Loaded load_file(const std::filesystem::path& path, bool map) {
  // Tensors and Values check what they are given, and here it comes from the file.
  try {
    return read_archive(path, map);
  } catch (const SerializationError& error) {
    refuse("cannot load '{}': {}", escaped_path(path), for_a_file(error.what()));
  } catch (const UsageError& error) {
    refuse("cannot load '{}': it is malformed: {}", escaped_path(path), error.what());
  } catch (const TypeError& error) {
    refuse("cannot load '{}': it is malformed: {}", escaped_path(path), error.what());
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
