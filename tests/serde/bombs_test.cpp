// Small inputs that ask for much memory or time. Each is tried with the default limits, in a child that the
// kernel allows little of either.
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>

#include "core/os/system.h"
#include "serde/control/control.h"
#include "serde/control_types.h"
#include "serde/file/file.h"
#include "serde/zip/directory.h"
#include "serde/zip/frame_writer.h"
#include "tests/core/child.h"
#include "tests/serde/support.h"
#include "transport/stream/frame_reader.h"

namespace tensorcall::serde::test {
namespace {

using namespace std::string_literals;
using tensorcall::test::Child;

constexpr std::size_t kMiB = std::size_t{1} << 20;

class Bombs : public testing::Test {
 protected:
  void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP()
        << "a sanitizer reserves its heap up front, so a cap on the address space would not bound it";
#endif
  }

  // Whether the checks pass with 64 MiB more than the process has now, and 5 s of CPU time.
  static testing::AssertionResult within_caps(const std::function<void()>& checks) {
    return Child([&](Child&) {
             rlim_t pages = 0;
             std::ifstream("/proc/self/statm") >> pages;
             const rlim_t bytes = pages * ::getpagesize() + 64 * kMiB;
             const rlimit memory{bytes, bytes};
             const rlimit time{5, 5};
             ASSERT_TRUE(::setrlimit(RLIMIT_AS, &memory) == 0 && ::setrlimit(RLIMIT_CPU, &time) == 0);
             ASSERT_THROW(Buffer::allocate(256 * kMiB), std::bad_alloc) << "the cap has no effect";
             checks();
           })
        .wait();
  }
};

template <class... Fields>
std::string packed(Fields... fields) {
  ByteVector bytes;
  put(bytes, fields...);
  return std::string(chars_of(bytes));
}

// With one tensor's record, of 8 bytes.
std::string archive_with(const std::string& opcodes) {
  ZipWriter writer(false, 2);
  writer.add_copy("a/data.pkl", bytes_of("\x80\x02" + opcodes + "."));
  writer.add_copy("a/data/0", bytes_of("12345678"));
  Frame frame;
  writer.finish(frame);
  return std::string(chars_of(frame.parts[0].buffer.bytes()));
}

Value loaded(const std::string& archive) {
  const core::Descriptor file(::memfd_create("archive", MFD_CLOEXEC));
  EXPECT_EQ(::write(file.get(), archive.data(), archive.size()), archive.size());
  return load_file(fmt::format("/proc/self/fd/{}", file.get()), false).value;
}

void expect_archive_refused(const std::string& archive, const std::string& as_message,
                            const std::string& as_file) {
  EXPECT_THAT([&] { unzipped(archive); }, refuses(as_message));
  EXPECT_THAT([&] { loaded(archive); }, refuses(as_file));
}

// By each of the three readers of pickles.
void expect_pickle_refused(const std::string& opcodes, const std::string& words) {
  EXPECT_THAT([&] { unpickled("\x80\x05" + opcodes + "\x85."); }, refuses(words));
  expect_archive_refused(archive_with(opcodes), words, words == "truncated" ? "damaged" : words);
}

// Each tuple holds the one before it twice. The first value is what `opcodes` make.
std::string doubling(std::string opcodes, char levels) {
  opcodes += '\x94';
  for (char key = 0; key != levels; ++key) opcodes += "h"s + key + "\x86\x94";
  return opcodes;
}

// A message with one buffer of 1 MiB.
auto with_buffer(const std::string& opcodes) {
  return [=] { decoded(frame_of(Mode::pickle, "\x80\x05" + opcodes + "\x85.", {Buffer::allocate(kMiB)})); };
}

TEST_F(Bombs, DeepNesting) {
  EXPECT_TRUE(within_caps([] {
    for (const std::string& opcodes :
         {repeated("(", kMiB), "N" + repeated("\x85", kMiB), repeated("]", 100'000) + repeated("a", 99'999),
          repeated("}N", 100'000) + "N" + repeated("s", 100'000)}) {
      expect_pickle_refused(opcodes, "max_depth");
    }
    // In a field that Round lacks: structs, lists of one list, and maps of one map.
    for (const std::string& bytes :
         {repeated("\xfc", kMiB), "\xf9" + repeated("\x19", kMiB), "\xfb" + repeated("\x01\xbb", kMiB)}) {
      EXPECT_THAT([&] { from_thrift<wire::Round>(bytes_of(bytes)); }, refuses("depth limit"));
    }
  }));
}

TEST_F(Bombs, HugeMemoIndices) {
  EXPECT_TRUE(within_caps([] {
    expect_pickle_refused("j\xff\xff\xff\xff", "memo entry 4294967295");
    const std::string sparse = "K\x07r\xff\xff\xff\xffj\xff\xff\xff\xff\x86";
    const Value pair = Value::tuple({7, 7});
    EXPECT_EQ(unpickled("\x80\x05" + sparse + "\x85."), Arguments{pair});
    EXPECT_EQ(unzipped(archive_with(sparse)), pair);
    EXPECT_EQ(loaded(archive_with(sparse)), pair);
  }));
}

TEST_F(Bombs, ReferencesThatDouble) {
  EXPECT_TRUE(within_caps([] {
    expect_pickle_refused(doubling("N", 100), "max_values");
    expect_pickle_refused(doubling("X\0\0\1\0"s + std::string(1 << 16, 'x'), 20), "max_metadata_bytes");
  }));
}

// Python would copy the bytes for each reference, and `as<Tensor>` the conjugate view.
TEST_F(Bombs, ReferencesToABufferThatIsCopiedForEach) {
  EXPECT_TRUE(within_caps([] {
    const std::string bytes = "C\x05\x04\0\x80\x80\x40Q"s;
    const auto tensor = [](char high_flags) {
      return "C\x08\x82"s + high_flags + packed('\0', DType::complex64) + "\x01\x80\x80\x08Q";
    };
    const auto list_of = [](const std::string& item, std::size_t count) {
      return with_buffer("](" + item + "\x94" + repeated("h\0"s, count) + "e");
    };
    EXPECT_NO_THROW(list_of(bytes, 100)());
    EXPECT_THAT(list_of(bytes, 10'000), refuses("max_metadata_bytes"));
    EXPECT_THAT(with_buffer(doubling(bytes, 16)), refuses("max_metadata_bytes"));

    const std::string plain = tensor(0);
    const std::string conjugate = tensor(2);
    EXPECT_NO_THROW(list_of(plain, 10'000)());
    EXPECT_THAT(list_of(conjugate, 10'000), refuses("max_metadata_bytes"));
    EXPECT_THAT(with_buffer("](" + repeated(conjugate, 10'000) + "e"), refuses("max_metadata_bytes"));
  }));
}

TEST_F(Bombs, ReferencesWithinTheLimitsAreEncodedAgainAsReferences) {
  EXPECT_TRUE(within_caps([] {
    const Arguments values = unpickled("\x80\x05" + doubling("N", 22) + "\x85.");
    EXPECT_LT(encoded(values).size(), 1000);
  }));
}

TEST_F(Bombs, NestedSetsThatDifferAtTheBottomAreComparedOnce) {
  EXPECT_TRUE(within_caps([] {
    const auto nested = [](const std::string& bottom) {
      return unpickled("\x80\x05" + repeated("(", 100) + bottom + repeated("\x91", 100) + "\x85.")[0];
    };
    EXPECT_FALSE(nested("K\1") == nested("K\2"));
  }));
}

TEST_F(Bombs, AHugeShapeWithAStrideOfZero) {
  EXPECT_TRUE(within_caps([] {
    const std::string id = packed('\1', '\0', DType::float32, '\1') + repeated("\x80", 7) + "\1\0"s;
    EXPECT_THAT(with_buffer("C\x0d" + id + "Q"), refuses("not dense"));

    const std::string archive = archive_with(
        "ctorch._utils\n_rebuild_tensor_v2\n((\x8c\x07storagectorch\nFloatStorage\n\x8c\1"
        "0\x8c\3cpuK\2tQK\0\x8a\x08"s +
        packed(std::int64_t{1} << 50) + "\x85K\0\x85\x89NtR"s);
    EXPECT_THAT([&] { unzipped(archive); }, refuses("not dense"));
    // torch.save writes an expanded tensor like this, and it loads as the view that it is.
    EXPECT_EQ(loaded(archive).as<Tensor>().buffer().size(), sizeof(float));
  }));
}

TEST_F(Bombs, ZipRecordsThatOverlap) {
  EXPECT_TRUE(within_caps([] {
    // A thousand tensors of 1 MiB, whose entries all point at the first one's record.
    ZipWriter writer(false, 0);
    std::string index = "\x80\x02(";
    for (int i = 1000; i != 2000; ++i) {
      index += fmt::format(
                   "ctorch._utils\n_rebuild_tensor_v2\n((\x8c\x07storagectorch\nByteStorage\n\x8c\4{}", i) +
               "\x8c\3cpuJ\0\0\x10\0tQK\0))\x89NtR"s;
    }
    writer.add_copy("a/data.pkl", bytes_of(index + "t."));
    writer.add_copy("a/data/1000", bytes_of(std::string(kMiB, 'x')));
    Frame frame;
    writer.finish(frame);
    std::string archive(chars_of(frame.parts[0].buffer.bytes()));
    auto end = Cursor(bytes_of(archive).last(sizeof(zip::End))).read<zip::End>();
    archive.resize(archive.size() - sizeof end);
    const std::string entry = archive.substr(archive.rfind("PK\1\2"), sizeof(zip::DirectoryEntry));
    for (int i = 1001; i != 2000; ++i, ++end.count) archive += entry + fmt::format("a/data/{}", i);
    end.directory_size = archive.size() - end.directory_offset;
    expect_archive_refused(archive + packed(end), "overlap", "overlap");
  }));
}

TEST_F(Bombs, FalseLengthsInPicklesAndArchives) {
  EXPECT_TRUE(within_caps([] {
    for (const char opcode : {'B', 'X', '\x8b', '\x8d', '\x8e', '\x95', '\x96'})
      expect_pickle_refused(packed(opcode, std::uint64_t{200 * kMiB}), "truncated");

    const std::string archive = archive_with("N");
    const auto ending_with = [&](const zip::End64& end) {
      return archive +
             packed(end, zip::End64Locator{.offset = archive.size()}, zip::End{.count = zip::kSee64Count});
    };
    expect_archive_refused(ending_with({.count = 1 << 30, .directory_size = 100}), "lacks records",
                           "lacks records");
    expect_archive_refused(ending_with({.count = 1, .directory_size = 200 * kMiB}), "outside itself",
                           "past its own");

    std::string lying = archive;
    const std::string sizes = packed(std::uint32_t{200 * kMiB}, std::uint32_t{200 * kMiB});
    lying.replace(archive.find("PK\1\2") + offsetof(zip::DirectoryEntry, record.stored_size), sizes.size(),
                  sizes);
    expect_archive_refused(lying, "outside itself", "overlaps");
  }));
}

TEST_F(Bombs, FalseLengthsInPreamblesAndControlMessages) {
  EXPECT_TRUE(within_caps([] {
    for (const auto& [preamble, words] :
         {std::pair{Preamble{.extension_bytes = 200 * kMiB}, "truncated"},
          std::pair{Preamble{.body_bytes = 200 * kMiB}, "announces a body"}}) {
      Frame frame = encoded({});
      write_preamble(preamble, frame);
      EXPECT_THAT([&] { decoded(frame); }, refuses(words));
    }
    // 200 Mi of: members, bytes of text, and in a field that is skipped, bytes, structs and pairs.
    for (const char* field : {"\x19\xfc", "\x18", "\xf8", "\xf9\xfc", "\xfb"}) {
      const std::string bytes = field + "\x80\x80\x80\x64\xcc\0"s;
      EXPECT_THAT([&] { from_thrift<wire::Roster>(bytes_of(bytes)); }, refuses("size limit"));
      EXPECT_THAT([&] { from_thrift<wire::Greeting>(bytes_of(bytes)); }, refuses("size limit"));
    }
  }));
}

TEST_F(Bombs, FalseLengthsInFrames) {
  using transport::ChunkHeader;
  struct Stream final : transport::ByteStream {
    std::size_t write(std::span<const iovec> /*spans*/) override { return 0; }
    std::size_t read(std::span<const iovec> spans) override {
      return bytes.copy(static_cast<char*>(spans[0].iov_base), spans[0].iov_len);
    }

    std::string bytes;
  };
  const auto receiving = [](const std::string& bytes) {
    return [=] {
      Stream stream;
      stream.bytes = bytes;
      Frame frame;
      transport::FrameReader(stream).receive(frame, {});
    };
  };
  EXPECT_TRUE(within_caps([&] {
    for (const auto type : {ChunkHeader::Type::whole, ChunkHeader::Type::open}) {
      EXPECT_THAT(receiving(packed(ChunkHeader{.type = type, .length = 257 * kMiB})),
                  refuses("max_metadata_bytes"));
      EXPECT_THAT(receiving(packed(ChunkHeader{.type = type, .buffer_count = ~0U})), refuses("max_tensors"));
      // The first buffer is within the limits, and must not be allocated before the second is seen.
      EXPECT_THAT(receiving(packed(ChunkHeader{.type = type, .buffer_count = 2}, 200 * kMiB,
                                   Limits().max_message_bytes)),
                  refuses("max_message_bytes"));
    }
  }));
}

}  // namespace
}  // namespace tensorcall::serde::test
