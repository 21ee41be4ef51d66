#include "training/embedding/checkpoint.h"

#include <algorithm>

#include <tensorcall/file.h>

#include "training/embedding/held_table.h"

namespace tensorcall::training {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kManifest = "table.pt";
constexpr std::string_view kFormat = "tensorcall.embedding";
constexpr std::int64_t kFormatVersion = 1;
constexpr std::string_view kPiecePrefix = "tensorcall-rows-";

// Only files that a save has named are touched.
template <class Predicate>
void remove_pieces(const fs::path& folder, Predicate is_unwanted) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPiecePrefix) && name.ends_with(".pt") && is_unwanted(name))
      fs::remove(entry, ignored);
  }
}

std::vector<std::string> save_pieces(const HeldTable& table, const TableSpec& spec, const fs::path& folder,
                                     const std::string& prefix) {
  const std::vector<std::string> names = spec.arrays();
  const std::int64_t rows = table.rows_per_piece();
  std::vector<std::string> pieces;
  for (std::int64_t first = 0; first < spec.rows; first += rows) {
    const std::vector<Tensor> arrays =
        table.read(first, std::min(first + rows, spec.rows), {0, names.size()});
    std::vector<Value::Entry> piece{{"first_row", first}};
    for (std::size_t i = 0; i != names.size(); ++i) piece.emplace_back(names[i], arrays[i]);
    pieces.push_back(fmt::format("{}{:05}.pt", prefix, pieces.size()));
    save(Value::dict(std::move(piece)), folder / pieces.back());
  }
  return pieces;
}

// One file of a checkpoint.
class Record {
 public:
  explicit Record(fs::path path) : path_(std::move(path)), value_(load(path_)) {}

  template <class T>
  T get(std::string_view key) const {
    try {
      if (const Value* found = value_.find(key)) return found->as<T>();
    } catch (const TypeError&) {
      // As if it were missing.
    }
    refuse(fmt::format("it is not from a table's checkpoint, since it has no proper '{}'", key));
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw SerializationError(fmt::format("cannot load '{}': {}", path_.native(), reason));
  }

 private:
  const fs::path path_;
  const Value value_;
};

void require_fit(const Record& manifest, const TableSpec& spec) {
  if (manifest.get<std::string>("format") != kFormat) manifest.refuse("it is not a table's checkpoint");
  if (manifest.get<std::int64_t>("version") != kFormatVersion)
    manifest.refuse("it is from a later release of tensorcall");
  const auto rows = manifest.get<std::int64_t>("rows");
  const auto dim = manifest.get<std::int64_t>("dim");
  if (rows != spec.rows || dim != spec.dim)
    manifest.refuse(fmt::format("it is {} x {}, and the table is {} x {}", rows, dim, spec.rows, spec.dim));
  const auto optimizer = manifest.get<std::string>("optimizer");
  if (optimizer != spec.optimizer_name() && spec.optimizer.kind != Optimizer::Kind::sgd)
    manifest.refuse(
        fmt::format("it was trained with {}, and the table has {}", optimizer, spec.optimizer_name()));
  if (manifest.get<std::int64_t>("steps") < 0) manifest.refuse("its count of steps is negative");
}

// A damaged checkpoint may be replaced.
void require_own_folder(const Service& service, const fs::path& folder) {
  if (!fs::exists(folder / kManifest)) return;
  try {
    const auto owner = Record(folder / kManifest).get<std::string>("name");
    if (owner != service.name())
      misuse("'{}' has the checkpoint of the table '{}': give {} a folder of its own", folder.native(), owner,
             service.title());
  } catch (const SerializationError&) {
    return;
  }
}

// Calls `visit(first, arrays)` for each piece.
template <class Visit>
void read_pieces(const Record& manifest, const TableSpec& spec, const fs::path& folder, Visit visit) {
  std::int64_t first = 0;
  for (const std::string& name : manifest.get<std::vector<std::string>>("pieces")) {
    if (name != fs::path(name).filename()) manifest.refuse("it names a file outside its folder");
    const Record piece(folder / name);
    const std::int64_t count = piece.get<Tensor>("weight").numel() / spec.dim;
    if (piece.get<std::int64_t>("first_row") != first || count > spec.rows - first)
      piece.refuse(fmt::format("it should have the rows from {} on", first));
    std::vector<Tensor> arrays;
    for (const std::string& key : spec.arrays()) {
      const auto array = piece.get<Tensor>(key);
      if (array.dtype() != DType::float32 || array.shape() != Shape{count, spec.dim})
        piece.refuse(fmt::format("its '{}' is not float32 of {} x {}", key, count, spec.dim));
      arrays.push_back(array.is_contiguous() ? array : array.clone());
    }
    visit(first, arrays);
    first += count;
  }
  if (first != spec.rows) manifest.refuse(fmt::format("its pieces have only {} rows", first));
}

}  // namespace

void save_table(const Service& service, const TableSpec& spec, const fs::path& folder) {
  fs::create_directories(folder);
  require_own_folder(service, folder);
  HeldTable table(service, spec);
  require_whole(table.hold(), service.title());

  const std::string prefix = fmt::format("{}{:016x}-", kPiecePrefix, table.token());
  std::vector<std::string> pieces;
  try {
    pieces = save_pieces(table, spec, folder, prefix);
  } catch (...) {
    remove_pieces(folder, [&](const std::string& name) { return name.starts_with(prefix); });
    throw;
  }
  save(Value::dict({{"format", kFormat},
                    {"version", kFormatVersion},
                    {"name", service.name()},
                    {"rows", spec.rows},
                    {"dim", spec.dim},
                    {"optimizer", spec.optimizer_name()},
                    {"steps", table.steps()},
                    {"pieces", Value::from(pieces)}}),
       folder / kManifest);
  remove_pieces(folder, [&](const std::string& name) { return !name.starts_with(prefix); });
}

// It is read twice, so that damage is found before any row has changed.
void load_table(const Service& service, const TableSpec& spec, const fs::path& folder) {
  HeldTable table(service, spec);
  table.hold();
  const Record manifest(folder / kManifest);
  require_fit(manifest, spec);
  read_pieces(manifest, spec, folder, [&](std::int64_t, const std::vector<Tensor>&) { table.hold(); });
  read_pieces(manifest, spec, folder,
              [&](std::int64_t first, const std::vector<Tensor>& arrays) { table.write(first, arrays); });
  table.finish_writing(manifest.get<std::int64_t>("steps"));
}

}  // namespace tensorcall::training
