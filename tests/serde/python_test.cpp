// The formats are the real ones: Python's pickle and zipfile read what we write, and the other way round.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>

#include "serde/bytes/byte_io.h"
#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

namespace fs = std::filesystem;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// As in interop.py.
constexpr std::size_t kManyTensors = 66'000;
constexpr std::size_t kHugeBytes = (std::size_t{1} << 32) + 4096;
constexpr std::string_view kHugeEnding = "the end";

// Takes no memory until it is touched.
Buffer mapped(std::size_t size, int file = -1) {
  const int flags = MAP_PRIVATE | MAP_NORESERVE | (file < 0 ? MAP_ANONYMOUS : 0);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return Buffer::adopt(data, size, std::shared_ptr<void>(data, [size](void* p) { munmap(p, size); }));
}

Value huge_then_small() {
  const Buffer huge = mapped(kHugeBytes);
  kHugeEnding.copy(reinterpret_cast<char*>(huge.data()) + kHugeBytes - kHugeEnding.size(),
                   kHugeEnding.size());
  return Value::list({Tensor(huge, DType::uint8, {kHugeBytes}), counting({100})});
}

void expect_huge_then_small(const Value& value) {
  const auto tensors = value.as<std::vector<Tensor>>();
  EXPECT_EQ(tensors.at(0).shape(), Shape{kHugeBytes});
  EXPECT_TRUE(chars_of(tensors[0].buffer().bytes()).ends_with(kHugeEnding));
  EXPECT_EQ(Value(tensors.at(1)), Value(counting({100})));
}

// Like `delivered`, but the last part is not copied.
Frame as_received(Frame frame) {
  const Frame::Part huge = frame.parts.back();
  frame.parts.pop_back();
  frame = delivered(frame);
  frame.parts.push_back(huge);
  return frame;
}

Value many_tensors() {
  std::vector<Value> tensors;
  tensors.reserve(kManyTensors);
  for (std::size_t i = 0; i != kManyTensors; ++i) tensors.emplace_back(counting({1}, DType::uint8, i));
  return Value::list(std::move(tensors));
}

class Python : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "tensorcall-interop-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
  }
  void TearDown() override { fs::remove_all(folder_); }

  // Runs a function of interop.py on the folder.
  void run(std::string_view function) const {
    const std::string command = fmt::format("'{}' -B '{}' {} '{}'", TENSORCALL_PYTHON, TENSORCALL_INTEROP,
                                            function, folder_.string());
    EXPECT_EQ(std::system(command.c_str()), 0) << command;
  }

  // Writes the stream as "head", and the buffers as "0", "1" and so on. A huge part is mostly a hole.
  void save(const Frame& frame) const {
    std::ofstream(folder_ / "head") << stream_of(frame);
    std::ofstream file;
    int buffers = 0;
    for (const Frame::Part& part : frame.parts) {
      if (!part.continues) file = std::ofstream(folder_ / std::to_string(buffers++));
      const std::size_t hole = part.buffer.size() == kHugeBytes ? kHugeBytes - kHugeEnding.size() : 0;
      if (hole != 0) file.seekp(static_cast<std::streamoff>(hole), std::ios::cur);
      file << chars_of(part.buffer.bytes().subspan(hole));
    }
  }

  void save_archive(const Frame& received) const {
    Frame whole{.head = encoded({}).head};
    for (const Buffer& piece : whole_archive(received)) whole.parts.push_back({piece, !whole.parts.empty()});
    save(whole);
  }

  Buffer load(const std::string& name) const {
    const int file = open((folder_ / name).c_str(), O_RDONLY | O_CLOEXEC);
    Buffer contents = mapped(fs::file_size(folder_ / name), file);
    close(file);
    return contents;
  }

  Value load_zip(bool checksums) const {
    Frame frame = frame_of(Mode::tensor_zip, "", {load("0")});
    Preamble preamble = read_preamble(frame);
    preamble.flags = checksums ? Preamble::kChecksums : 0;
    write_preamble(preamble, frame);
    return decoded(frame).at(0);
  }

  fs::path folder_;
};

TEST_F(Python, ReadsOurPlainData) {
  save(encoded(plain_data()));
  run("check_plain_data");
}

TEST_F(Python, ReadsOurPickledTensors) {
  save(encoded({state_dict()}, {Mode::pickle}));
  run("check_pickled_state_dict");
}

TEST_F(Python, WritesPlainDataThatWeReadInEveryProtocol) {
  run("write_plain_data");
  for (const char* pickler : {"c", "python"}) {
    for (int protocol = 2; protocol <= 5; ++protocol) {
      const std::string name = pickler + std::to_string(protocol);
      EXPECT_EQ(unpickled(chars_of(load(name).bytes())), plain_data()) << name;
    }
  }
}

TEST_F(Python, WritesPersistentIdsThatWeRead) {
  run("write_pickled_tensor");
  const Frame frame = frame_of(Mode::pickle, chars_of(load("head").bytes()), {load("0")});
  EXPECT_EQ(decoded(frame), (Arguments{"before", counting({2, 3})}));
}

TEST_F(Python, WritesObjectsAndCyclesThatWeRefuse) {
  run("write_refused");
  EXPECT_THAT([&] { unpickled(chars_of(load("object").bytes())); }, refuses("fractions.Fraction"));
  EXPECT_THAT([&] { unpickled(chars_of(load("cycle").bytes())); }, refuses("contains itself"));
}

TEST_F(Python, ReadsOurZip) {
  save_archive(delivered(encoded({state_dict()}, {.checksums = true})));
  run("check_zipped_state_dict");
}

TEST_F(Python, WritesAZipThatWeRead) {
  run("write_zipped_state_dict");
  const Value arrived = load_zip(true);
  EXPECT_EQ(arrived, state_dict());
  const void* weight = arrived.find("weight")->as<Tensor>().data();
  EXPECT_EQ(weight, arrived.find("tied")->as<Tensor>().data());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(weight) % Buffer::kAlignment, 0);
}

TEST_F(Python, ReadsOurZipOfMoreThan65535Records) {
  save(encoded({many_tensors()}, {.checksums = true}));
  run("check_many");
  EXPECT_TRUE(load_zip(true) == many_tensors());
}

TEST_F(Python, WritesAZipOfMoreThan65535RecordsThatWeRead) {
  run("write_many");
  EXPECT_TRUE(load_zip(true) == many_tensors());
}

class PythonAbove4GiB : public Python {
 protected:
  void SetUp() override {
    if (kSanitized) GTEST_SKIP() << "sanitizers need shadow memory for mappings of several GiB";
    Python::SetUp();
  }
};

TEST_F(PythonAbove4GiB, ReadsOurZip) {
  const Frame sent = encoded({huge_then_small()});
  expect_huge_then_small(decoded(as_received(sent)).at(0));
  save_archive(as_received(sent));
  run("check_huge_zip");
  expect_huge_then_small(load_zip(false));
}

TEST_F(PythonAbove4GiB, WritesAZipThatWeRead) {
  run("write_huge_zip");
  expect_huge_then_small(load_zip(false));
}

TEST_F(PythonAbove4GiB, ReadsOurPickle) {
  const Frame frame = encoded({huge_then_small()}, {Mode::pickle});
  save(frame);
  run("check_huge_pickle");
  expect_huge_then_small(decoded(frame).at(0));
}

}  // namespace
}  // namespace tensorcall::serde::test
