// Archives, as a message's body and as a file. An input is some options, and then either an archive or, so
// that a record can change its length and still be found, records that are packed here.
#include <sys/mman.h>
#include <unistd.h>

#include <libdeflate.h>

#include <tensorcall/convert.h>

#include "core/os/system.h"
#include "serde/bytes/checksum.h"
#include "serde/file/annotation.h"
#include "serde/file/data_pkl_writer.h"
#include "serde/file/file.h"
#include "serde/torch/symbols.h"
#include "serde/torch/tensor_zip.h"
#include "serde/zip/directory.h"
#include "serde/zip/format.h"
#include "serde/zip/frame_writer.h"
#include "serde/zip/headers.h"
#include "serde/zip/memory_reader.h"
#include "tests/fuzz/support.h"

namespace tensorcall::fuzz {
namespace {

using namespace std::string_literals;
using Access = detail::ValueAccess;
using detail::Tag;
using serde::bytes_of;
using serde::chars_of;

constexpr std::uint8_t kAsFile = 1;
constexpr std::uint8_t kAsRecords = 2;
// For a message, to verify its checksums. For a file, to map it.
constexpr std::uint8_t kOtherWay = 4;

// Ends each record's name, and its data.
constexpr std::string_view kSeparator = "\xfe\xfd";

std::string record(std::string_view name, ByteSpan data) {
  return fmt::format("{}{}{}{}", name, kSeparator, chars_of(data), kSeparator);
}

Buffer pack(std::string_view records) {
  const auto next = [&] {
    const std::string_view field = records.substr(0, records.find(kSeparator));
    records.remove_prefix(std::min(records.size(), field.size() + kSeparator.size()));
    return field;
  };
  serde::ZipWriter writer(true, 0);
  while (!records.empty()) {
    const std::string name = "a/"s.append(next());
    writer.add_copy(name, bytes_of(next()));
  }
  Frame frame;
  writer.finish(frame);
  return delivered(frame).parts[0].buffer;
}

// Alone, and with the data of one large tensor apart.
void read_message(const Buffer& archive, bool checksums) {
  static const Buffer kApart = exact_buffer(serde::zip::kSmallestApart);
  const Frame::Parts parts = {{kApart}};
  for (const std::size_t count : {0, 1}) {
    Value value;
    try {
      value = serde::decode_tensor_zip(archive.bytes(), {parts.data(), count}, checksums, kLimits);
    } catch (const Error&) {
      continue;
    }
    require_sound({&value, 1});
  }
}

void read_file(const Buffer& archive, bool map) {
  const core::Descriptor file(::memfd_create("archive", MFD_CLOEXEC));
  require(::write(file.get(), archive.data(), archive.size()) == std::ssize(archive),
          "a memfd can be written");
  serde::Loaded loaded;
  try {
    loaded = serde::load_file(fmt::format("/proc/self/fd/{}", file.get()), map);
  } catch (const SerializationError&) {
    return;
  }
  const Value values[] = {loaded.value, serde::file::annotation_of(loaded.value).attributes};
  require_sound(values);
}

std::string records_of_archive(const Frame::Parts& parts) {
  std::string records;
  const serde::ZipReader zip(parts[0].buffer.bytes(), {}, 0, std::span(parts).subspan(1));
  for (const auto& each : zip.records()) records += record(each.name, each.data);
  return records;
}

std::string records_of_file(const Value& value) {
  const serde::file::DataPkl data_pkl = serde::file::write_data_pkl(value);
  std::string records = record("data.pkl", data_pkl.pickle);
  if (!data_pkl.types.empty()) records += record(".tensorcall/types", data_pkl.types);
  for (std::size_t i = 0; i != data_pkl.records.all().size(); ++i)
    records += record(fmt::format("data/{}", i), data_pkl.records.all()[i].memory);
  return records;
}

// The types that only files have.
std::vector<Value> sample_files() {
  const auto tensor = [](DType dtype, const Shape& shape, std::uint8_t traits = detail::kTorch) {
    return serde::make_tensor(sample_tensor(shape, dtype).buffer(), dtype, shape, {}, traits);
  };
  const Value floats = tensor(DType::float32, {2});
  const Value indices = tensor(DType::int64, {1, 2});
  const Value size = Value::tuple({4});
  return {
      tensor(DType::float32, {2}, detail::kParameter | detail::kRequiresGrad),
      tensor(DType::float8_e4m3fn, {2}, detail::kRequiresGrad),
      serde::file::with_annotation(floats, {.attributes = Value::dict({{"a", indices}}), .is_negated = true}),
      Value::list({tensor(DType::int16, {2}, detail::kNumpy),
                   tensor(DType::float16, {}, detail::kNumpy | detail::kScalar)}),
      Access::tagged(Tag::numpy_array, {"<U1", Value::tuple({2}), tensor(DType::uint8, {8}), false}),
      Access::tagged(Tag::sparse, {"sparse_coo", size, floats, indices, true}),
      Access::tagged(Tag::sparse, {"sparse_csr", size, floats, indices, indices}),
      Access::tagged(Tag::quantized, {tensor(DType::qint8, {2}), 0.5, 0}),
      Access::tagged(Tag::quantized, {tensor(DType::qint8, {2}), floats, indices, 0}),
      Value::list({Access::tagged(Tag::torch_device, {"cpu"}), Access::tagged(Tag::torch_dtype, {"int8"})}),
  };
}

// What PyTorch and NumPy write, and we only read. The tensors have a storage of 8 bytes.
std::vector<std::string> foreign_pickles() {
  const auto text = [](const std::string& chars) { return packed('\x8c', char(chars.size())) + chars; };
  const auto dtype = [&](const char* code, const char* order, const std::string& layout,
                         const std::string& more) {
    return "cnumpy\ndtype\n" + text(code) + "\x89\x88\x87R(K\3" + text(order) + layout + "K\1K\1" + more +
           "tb";
  };
  const auto array = [](const std::string& type) {
    return "cnumpy._core.multiarray\n_reconstruct\ncnumpy\nndarray\nN\x85N\x87R(K\1K\1K\1\x86" + type +
           "\x88" + "C\10eightbyttb";
  };
  const std::string plain = "NNNK\1";
  const std::string shorts = dtype("i2", ">", plain, "");
  const std::string pair = dtype("V4", "|", "(" + shorts + "K\2\x85tNNK\4", "");
  const std::string fields = "N" + text("a") + text("b") + "\x86}(" + text("a") + shorts + "K\0\x86"s +
                             text("b") + pair + "K\4\x86uK\10";
  const std::string rebuild = "ctorch._utils\n_rebuild_tensor_v2\n";
  const std::string view =
      "((" + text("storage") + "ctorch\nFloatStorage\n" + text("0") + text("cpu") + "K\2tQK\1K\3\x85K\0\x85"s;
  return {
      array(dtype("V8", "|", fields, "")),
      array(dtype("M8", "<", plain, "}(C\2nsK\1t\x86")),
      "cnumpy._core.multiarray\nscalar\n" + shorts + "C\2hi\x86R",
      "cnumpy._core.numeric\n_frombuffer\n(C\4four" + shorts + "K\1K\2\x86" + text("K") + "K\1K\0\x86tR"s,
      "ctorch._utils\n_rebuild_tensor\n" + view + "tR",
      rebuild + view + "\x89N}(" + text("neg") + "\x88" + text("conj") + "\x88utR",
      "ctorch._tensor\n_rebuild_from_type_v2\n(" + rebuild + "ctorch\nTensor\n" + view + "\x89Nt}NNstR",
  };
}

// As another tool would pack it: compressed, not aligned, and with the end of a ZIP64 archive.
std::string foreign_archive(std::string_view pickle) {
  namespace zip = serde::zip;
  std::string deflated(pickle.size() + 64, '\0');
  libdeflate_compressor* compressor = libdeflate_alloc_compressor(6);
  deflated.resize(libdeflate_deflate_compress(compressor, pickle.data(), pickle.size(), deflated.data(),
                                              deflated.size()));
  libdeflate_free_compressor(compressor);

  const std::string name = "a/data.pkl";
  zip::RecordFields fields = zip::RecordHeaders{name, zip::kSee64, 0}.fields(0);
  fields.method = zip::kDeflated;
  const std::string contents = packed(zip::LocalHeader{.record = fields}) + name + deflated;
  const std::string sizes = packed(zip::ExtraField{zip::kZip64Tag, 16}, pickle.size(), deflated.size());
  fields.extra_size = sizes.size();
  const std::string directory = packed(zip::DirectoryEntry{.record = fields}) + name + sizes;
  return contents + directory +
         packed(
             zip::End64{.count = 1, .directory_size = directory.size(), .directory_offset = contents.size()},
             zip::End64Locator{.offset = contents.size() + directory.size()},
             zip::End{.count = zip::kSee64Count});
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  const auto add = [&](std::uint8_t options, std::string_view rest) {
    inputs.push_back(packed(options).append(rest));
  };
  for (const std::vector<Value>& values : sample_messages()) {
    const Frame frame = delivered(encoded(values, {.checksums = true}));
    if (serde::read_preamble(frame).mode == Mode::tensor_zip) {
      const Buffer& archive = frame.parts[0].buffer;
      for (const int options : {0, +kOtherWay, +kAsFile, kAsFile | kOtherWay})
        add(options, chars_of(archive.bytes()));
      add(kAsRecords, records_of_archive(frame.parts));
    }
    if (frame.size() < 4096) add(kAsFile | kAsRecords, records_of_file(Value::list(values)));
  }
  for (const Value& value : sample_files()) add(kAsFile | kAsRecords, records_of_file(value));
  for (const std::string& pickle : foreign_pickles()) {
    add(kAsFile | kAsRecords,
        record("data.pkl", bytes_of("\x80\x04" + pickle + ".")) + record("data/0", bytes_of("eightbyt")));
  }
  add(kAsFile, foreign_archive("\x80\x02(" + std::string(100, 'N') + "t."));
  return inputs;
}

void test_one(ByteSpan input) {
  if (input.empty()) return;
  const auto options = std::to_integer<std::uint8_t>(input[0]);
  const ByteSpan rest = input.subspan(1);
  const Buffer archive = (options & kAsRecords) != 0 ? pack(chars_of(rest)) : exact_copy(rest);
  ((options & kAsFile) != 0 ? read_file : read_message)(archive, (options & kOtherWay) != 0);
}

}  // namespace tensorcall::fuzz
