// What files must do whatever wrote them. tests/python/test_files.py holds them against PyTorch and NumPy.
#include "serde/file/file.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <system_error>

#include "core/os/interruption.h"
#include "core/os/system.h"
#include "serde/file/annotation.h"
#include "serde/file/data_pkl_writer.h"
#include "serde/torch/symbols.h"
#include "serde/zip/frame_writer.h"
#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Access = detail::ValueAccess;

Value with_traits(const Tensor& tensor, std::uint8_t traits) {
  return make_tensor(tensor.buffer(), tensor.dtype(), tensor.shape(), tensor.strides(), traits);
}

Value shared(Value container) {
  Access::container(container).aliased = true;
  return container;
}

// One of each thing that data.pkl has its own form for.
Value assortment() {
  using enum detail::Tag;
  const Value list = shared(Value::list({1, 2.5}));
  const Value record = Value::list({Value::tuple({"a", "<i2", Value::tuple({2})})});
  return Value::tuple({
      Value::ordered_dict({{"w", with_traits(counting({2}), detail::kParameter)}}, {{"_metadata", list}}),
      list,
      file::with_annotation(with_traits(counting({1}), detail::kTorch),
                            {.attributes = Value::dict({{"a", list}})}),
      Value::frozenset({Bytes("\xff\0"s)}),
      Value::bytearray({}),
      with_traits(counting({2}, DType::uint16), detail::kNumpy),
      with_traits(counting({}), detail::kNumpy | detail::kScalar),
      with_traits(counting({1}, DType::complex64), detail::kConjugate),
      Access::tagged(counter, {Value::dict({{1, 2}})}),
      Access::tagged(torch_device, {"cuda:1"}),
      Access::tagged(numpy_array, {record, Value::tuple({1}), counting({4}, DType::uint8), false}),
      Access::tagged(quantized, {counting({2}, DType::qint8), 0.5, 1}),
      Access::tagged(sparse,
                     {"sparse_coo", Value::tuple({3}), counting({1}), counting({1, 1}, DType::int64), true}),
  });
}

class File : public testing::Test {
 protected:
  File() { fs::create_directory(folder); }
  ~File() override { fs::remove_all(folder); }

  std::string contents() const {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  Value load(std::string_view bytes) const {
    // Some file systems flush a file that is truncated and written again.
    fs::remove(path);
    std::ofstream(path, std::ios::binary) << bytes;
    return load_file(path, false).value;
  }

  Value load_pickle(const std::string& opcodes) const {
    ZipWriter writer(false, 1);
    writer.add_copy("a/data.pkl", bytes_of("\x80\x02" + opcodes + "."));
    Frame frame;
    writer.finish(frame);
    return load(chars_of(frame.parts[0].buffer.bytes()));
  }

  const fs::path folder = fs::temp_directory_path() / ("tensorcall-test-" + core::random_hex(8));
  const fs::path path = folder / "file.pt";
};

TEST_F(File, GivesBackWhatWasSavedWhetherReadOrMapped) {
  for (const Value& value : {assortment(), state_dict(), Value(), Value(counting({3, 100'000}))}) {
    save_file(value, path);
    EXPECT_EQ(load_file(path, false).value, value);
    EXPECT_EQ(load_file(path, true).value, value);
  }
}

TEST_F(File, HoldsMoreRecordsThanAPlainZipCounts) {
  const Tensor all = counting({66'000}, DType::uint8);
  std::vector<Value> each;
  for (std::int64_t i = 0; i != all.numel(); ++i)
    each.emplace_back(Tensor::view(all.data<std::uint8_t>() + i, {1}));
  const Value list = Value::list(std::move(each));
  save_file(list, path);
  EXPECT_TRUE(load_file(path, false).value == list);
}

TEST_F(File, ViewsThatOverlapShareMemoryAgain) {
  const Tensor all = counting({4, 4}, DType::uint8);
  const auto* first = all.data<std::uint8_t>();
  const Value views = Value::list({Tensor::view(first + 4, {4}), Tensor::view(first + 1, {3}, {4}),
                                   Tensor::view(first + 15, {1}), Tensor::view(first + 3, {4}, {-1})});
  save_file(views, path);
  const Value loaded = load_file(path, false).value;
  EXPECT_EQ(loaded, views);
  const auto tensors = loaded.as<std::vector<Tensor>>();
  EXPECT_EQ(tensors[0].data<std::uint8_t>() + 1, tensors[1].data<std::uint8_t>() + tensors[1].strides()[0]);
}

TEST_F(File, ALoadedTensorIsSavedAgainWithItsAttributesAndItsCloneWithout) {
  const Value attributes = Value::dict({{"no_decay", true}, {"scale", counting({1})}});
  save_file(file::with_annotation(with_traits(counting({2}), detail::kTorch), {.attributes = attributes}),
            path);
  const auto tensor = load_file(path, false).value.as<Tensor>();
  save_file(Value::list({tensor, tensor.clone()}), path);
  const Value again = load_file(path, false).value;
  EXPECT_EQ(file::annotation_of(again.items()[0]).attributes, attributes);
  EXPECT_TRUE(file::annotation_of(again.items()[1]).attributes.is_none());
}

TEST_F(File, RefusesAttributesThatNestWithoutEnd) {
  const Value tensor = counting({1});
  const auto key = [](std::uint32_t number) { return std::string(reinterpret_cast<char*>(&number), 4); };
  constexpr std::uint32_t kFirst = 100;
  std::string opcodes(chars_of(file::write_data_pkl(tensor).pickle));
  opcodes.pop_back();
  // It ends with the tensor's memo key.
  opcodes.replace(opcodes.size() - 4, 4, key(kFirst));
  // Each parameter has the one before it as an attribute.
  for (std::uint32_t at = kFirst; at != kFirst + kMaxDepth; ++at) {
    opcodes += "ctorch._utils\n_rebuild_parameter_with_state\n(j" + key(kFirst) + "\x89N}Nj" + key(at) +
               "stRr" + key(at + 1);
  }
  ZipWriter writer(false, 2);
  writer.add_copy("a/data.pkl", bytes_of(opcodes));
  writer.add_copy("a/data/0", Access::tensor(tensor).buffer.bytes());
  Frame frame;
  writer.finish(frame);
  EXPECT_THAT([&] { load(chars_of(frame.parts[0].buffer.bytes())); }, refuses("max_depth"));
}

TEST_F(File, RefusesAPathThatTheSystemWouldCutShort) {
  const fs::path longer = path.native() + "\0.new"s;
  save_file("old", path);
  EXPECT_THAT([&] { save_file("new", longer); }, refuses("file.pt\\x00.new': a path cannot have a NUL"));
  EXPECT_THAT([&] { load_file(longer, false); }, refuses("a path cannot have a NUL"));
  EXPECT_EQ(load_file(path, false).value, "old");
}

TEST_F(File, RefusesEveryTruncation) {
  save_file(Value::list({counting({3})}), path);
  const std::string whole = contents();
  for (std::size_t size = 1; size != whole.size(); ++size) {
    EXPECT_THAT([&] { load(whole.substr(0, size)); }, refuses("truncated")) << size;
  }
}

TEST_F(File, LoadsTheSameOrIsRefusedWhicheverByteChanges) {
  const Value value = Value::dict({{"w", counting({3})}});
  save_file(value, path);
  const std::string whole = contents();
  for (std::size_t at = 0; at != whole.size(); ++at) {
    std::string changed = whole;
    changed[at] ^= 0x41;
    try {
      EXPECT_EQ(load(changed), value) << at;
    } catch (const SerializationError& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr(path.native()));
    }
  }
}

TEST_F(File, WithoutChecksumsAChangedPickleCausesNoOtherError) {
  save_file(assortment(), path);
  std::string whole = contents();
  for (std::size_t at = 0; (at = whole.find("PK\1\2", at)) != std::string::npos; ++at)
    whole.replace(at + 16, 4, 4, 0);
  ASSERT_EQ(load(whole), assortment());
  int refused = 0;
  for (std::size_t at = 0; at != whole.find("archive/data/0"); ++at) {
    for (const int change : {1, -1, 0x80}) {
      std::string changed = whole;
      changed[at] = static_cast<char>(changed[at] + change);
      try {
        load(changed);
      } catch (const SerializationError&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST_F(File, RefusesTheTagsOfAMessage) {
  EXPECT_THAT([&] { load_pickle("ctensorcall\npickled\n)R"); }, refuses("tensorcall.pickled"));
}

TEST_F(File, RefusesReferencesThatMultiply) {
  std::string doubling = "]q\0"s;
  Value value = shared(Value::list({}));
  for (char level = 0; level != 40; ++level) {
    doubling += {'h', level, '\x86', 'q', static_cast<char>(level + 1)};
    value = shared(Value::tuple({value, value}));
  }
  EXPECT_THAT([&] { load_pickle(doubling); }, refuses("exceeds the limit"));
  EXPECT_THAT([&] { save_file(value, path); }, refuses("repeated so often"));
  EXPECT_THAT([&] { load_pickle("]q\0cbuiltins\nset\nh\0\x85R\x86"s); }, refuses("does not need"));
}

TEST_F(File, LoadsTheDeepestValueThatItSaves) {
  Value value = assortment();
  for (int depth = 0; depth != 495; ++depth) value = Value::list({value});
  save_file(value, path);
  EXPECT_TRUE(load_file(path, false).value == value);
  for (int depth = 0; depth != 5; ++depth) value = Value::list({value});
  EXPECT_THAT([&] { save_file(value, path); }, refuses("500 deep"));
}

TEST_F(File, AnInterruptedSaveLeavesTheOldFileAndNothingElse) {
  // Asks to stop once the temporary file is open.
  struct WhileWriting final : core::Interruption {
    explicit WhileWriting(const fs::path& watched) : folder(fs::canonical(watched)) {}
    bool ask() noexcept override {
      std::error_code closed;
      return std::ranges::any_of(fs::directory_iterator("/proc/self/fd"), [&](const fs::path& link) {
        return fs::read_symlink(link, closed).parent_path() == folder;
      });
    }
    fs::path folder;
  };
  save_file("old", path);
  const std::uint8_t byte = 1;
  try {
    const WhileWriting interruption(folder);
    save_file(with_traits(Tensor::view(&byte, {std::int64_t{1} << 30}, {0}), detail::kNumpy), path);
    FAIL() << "it was not interrupted";
  } catch (const std::system_error& error) {
    EXPECT_EQ(error.code(), std::errc::interrupted);
  }
  EXPECT_EQ(load_file(path, false).value, "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

}  // namespace
}  // namespace tensorcall::serde::test
