#include "training/embedding/checkpoint.h"

#include <algorithm>

#include <tensorcall/file.h>

#include "training/random.h"

namespace tensorcall::training {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kManifest = "table.pt";
constexpr std::string_view kFormat = "tensorcall.embedding";
constexpr std::int64_t kFormatVersion = 1;
constexpr std::string_view kPiecePrefix = "tensorcall-rows-";
constexpr std::int64_t kPieceBytes = 16 << 20;

// The table is held while this lives. The lead comes first, since its hold waits for a whole step.
class HeldTable {
 public:
  HeldTable(const Service& service, const TableSpec& spec) noexcept : service_(service), spec_(spec) {}
  HeldTable(const HeldTable&) = delete;
  HeldTable& operator=(const HeldTable&) = delete;
  ~HeldTable() {
    for (std::size_t server = spec_.servers.size(); server-- != 0;) {
      try {
        service_.start(spec_.servers[server], verb::kRelease, token_).wait();
      } catch (const Error&) {
        // The hold lapses.
      }
    }
  }

  // Takes or renews the hold. Returns the count of steps, or nothing if the table is half loaded.
  std::optional<std::int64_t> hold() const {
    std::optional<std::int64_t> steps;
    bool all_whole = true;
    for (const int rank : spec_.servers) {
      const auto [is_whole, own] = service_.call<std::pair<bool, std::int64_t>>(rank, verb::kHold, token_);
      steps = steps.value_or(own);
      all_whole = all_whole && is_whole;
    }
    return all_whole ? steps : std::nullopt;
  }

  std::vector<Tensor> read(std::int64_t first, std::int64_t end) const {
    std::vector<Future<std::vector<Tensor>>> replies;
    for (std::int64_t server = 0; server != spec_.server_count(); ++server) {
      const std::int64_t from = spec_.rows_below(first, server);
      replies.push_back(service_.start<std::vector<Tensor>>(spec_.servers[server], verb::kRead, token_, from,
                                                            spec_.rows_below(end, server) - from));
    }
    std::vector<Tensor> arrays(spec_.arrays().size());
    for (Tensor& array : arrays) array = Tensor::empty({end - first, spec_.dim}, DType::float32);
    for (std::int64_t server = 0; server != spec_.server_count(); ++server) {
      const std::vector<Tensor> own = Service::finish(std::move(replies[server]));
      for (std::size_t i = 0; i != arrays.size(); ++i) {
        const Tensor place = rows_of(server, first, arrays[i]);
        if (own.at(i).shape() != place.shape()) throw SerializationError("a server has sent other rows");
        for (std::int64_t row = 0; row != place.shape()[0]; ++row) {
          std::copy_n(own[i].data<float>() + row * spec_.dim, spec_.dim,
                      place.data<float>() + row * place.strides()[0]);
        }
      }
    }
    return arrays;
  }

  void write(std::int64_t first, const std::vector<Tensor>& arrays) const {
    std::vector<Future<void>> replies;
    for (std::int64_t server = 0; server != spec_.server_count(); ++server) {
      std::vector<Tensor> own;
      own.reserve(arrays.size());
      for (const Tensor& array : arrays) own.push_back(rows_of(server, first, array));
      replies.push_back(service_.start(spec_.servers[server], verb::kWrite, token_,
                                       spec_.rows_below(first, server), std::move(own)));
    }
    for (Future<void>& reply : replies) Service::finish(std::move(reply));
  }

  void finish_writing(std::int64_t steps) const {
    for (const int rank : spec_.servers) service_.call(rank, verb::kWritten, token_, steps);
  }

  std::uint64_t token() const noexcept { return token_; }

 private:
  // A view of one server's rows in an array that starts at the id `first`.
  Tensor rows_of(std::int64_t server, std::int64_t first, const Tensor& array) const {
    const std::int64_t from = spec_.rows_below(first, server);
    const std::int64_t count = spec_.rows_below(first + array.shape()[0], server) - from;
    const std::int64_t skipped = count == 0 ? 0 : from * spec_.server_count() + server - first;
    return Tensor::view(array.data<float>() + skipped * spec_.dim, {count, spec_.dim},
                        {spec_.server_count() * spec_.dim, 1});
  }

  const Service& service_;
  const TableSpec& spec_;
  const std::uint64_t token_ = unique_number();
};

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
  const std::int64_t rows = std::max<std::int64_t>(1, kPieceBytes / (std::ssize(names) * spec.dim * 4));
  std::vector<std::string> pieces;
  for (std::int64_t first = 0; first < spec.rows; first += rows) {
    const std::vector<Tensor> arrays = table.read(first, std::min(first + rows, spec.rows));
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
  const HeldTable table(service, spec);
  const std::optional<std::int64_t> steps = table.hold();
  if (!steps) misuse("{} is not saved, since a load of it was cut off: load it again", service.title());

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
                    {"steps", *steps},
                    {"pieces", Value::from(pieces)}}),
       folder / kManifest);
  remove_pieces(folder, [&](const std::string& name) { return !name.starts_with(prefix); });
}

// It is read twice, so that damage is found before any row has changed.
void load_table(const Service& service, const TableSpec& spec, const fs::path& folder) {
  const HeldTable table(service, spec);
  table.hold();
  const Record manifest(folder / kManifest);
  require_fit(manifest, spec);
  read_pieces(manifest, spec, folder, [&](std::int64_t, const std::vector<Tensor>&) { table.hold(); });
  read_pieces(manifest, spec, folder,
              [&](std::int64_t first, const std::vector<Tensor>& arrays) { table.write(first, arrays); });
  table.finish_writing(manifest.get<std::int64_t>("steps"));
}

}  // namespace tensorcall::training
