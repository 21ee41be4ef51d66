// Archives that are damaged, or that hold what a message must not.
#include "serde/zip/format.h"
#include "serde/zip/frame_writer.h"
#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

using namespace std::string_literals;

using Records = std::vector<std::pair<std::string, std::string>>;

std::string archive_with(const Records& records) {
  ZipWriter writer(false, records.size());
  for (const auto& [name, data] : records) writer.add_copy(name, bytes_of(data));
  Frame frame;
  writer.finish(frame);
  return std::string(chars_of(frame.parts[0].buffer.bytes()));
}

// The opcodes for each part of one tensor, whose record has 8 bytes.
struct Described {
  std::string storage = "ctorch\nFloatStorage\n";
  std::string key = "\x8c\x01"s + "0";
  std::string location = "\x8c\x03"s + "cpu";
  std::string count = "K\x02";
  std::string offset = "K\0"s;
  std::string shape = "K\x02\x85";
  std::string strides = "K\x01\x85";
  std::string requires_grad = "\x89";
  std::string lazy_bits;

  void operator()() const {
    const std::string index = "\x80\x02"s + "ctorch._utils\n_rebuild_tensor_v2\n((\x8c\x07storage" + storage +
                              key + location + count + "tQ" + offset + shape + strides + requires_grad + "N" +
                              lazy_bits + "tR.";
    unzipped(archive_with({{"a/data.pkl", index}, {"a/data/0", "12345678"}}));
  }
};

// Changes the header of that type that comes last.
template <class Header, class Change>
auto unzipping_with(Change change) {
  return [change] {
    std::string archive = archive_of(state_dict());
    const Header blank;
    const std::size_t at = archive.rfind(reinterpret_cast<const char*>(&blank), std::string::npos, 4);
    auto header = Cursor(bytes_of(archive).subspan(at)).read<Header>();
    change(header);
    std::memcpy(&archive[at], &header, sizeof header);
    unzipped(archive);
  };
}

Value small_and_large() {
  constexpr std::int64_t kLarge = zip::kSmallestApart;
  return Value::list({counting({kLarge}, DType::uint8), counting({kLarge - 1}, DType::uint8, 1),
                      counting({3}, DType::uint8, 2), counting({kLarge + 1}, DType::uint8, 3)});
}

TEST(TensorZip, LargeTensorsTravelApartAndNoTensorKeepsAnotherAlive) {
  const Frame frame = encoded({small_and_large()}, {.checksums = true});
  EXPECT_EQ(frame.buffer_count(), 3);
  EXPECT_EQ(frame.head.size(), sizeof(Preamble));
  const Value list = decoded(delivered(frame)).at(0);
  EXPECT_EQ(list, small_and_large());
  for (const Value& item : list.items()) EXPECT_TRUE(item.as<Tensor>().buffer().storage()->unique());
  EXPECT_EQ(unzipped(archive_of(list, true)), list);
}

TEST(TensorZip, HasNoMoreBuffersThanTensors) {
  const Value list = Value::list({counting({zip::kSmallestApart}), counting({zip::kSmallestApart + 1})});
  EXPECT_EQ(decoded(delivered(encoded({list})), {.max_tensors = 2}).at(0), list);
  EXPECT_EQ(encoded({list}).buffer_count(), 2);
  EXPECT_EQ(unzipped(archive_of(list)), list);
}

TEST(TensorZip, RefusesBuffersThatAreNotItsRecords) {
  const Frame frame = delivered(encoded({small_and_large()}));
  const auto with = [&](std::initializer_list<std::size_t> indices) {
    std::vector<Buffer> parts;
    for (const std::size_t index : indices) parts.push_back(frame.parts[index].buffer);
    return [parts] { decoded(frame_of(Mode::tensor_zip, "", parts)); };
  };
  EXPECT_NO_THROW(with({0, 1, 2})());
  EXPECT_THAT(with({0, 2, 1}), refuses("differs from its buffer"));
  for (const auto& attempt : {with({}), with({0}), with({0, 1}), with({0, 1, 2, 2})})
    EXPECT_THROW(attempt(), SerializationError);
}

TEST(TensorZip, RefusesEveryTruncation) {
  const std::string whole = archive_of(Value::list({counting({3})}));
  for (std::size_t size = 0; size != whole.size(); ++size) {
    EXPECT_THROW(unzipped(whole.substr(0, size)), SerializationError) << size;
  }
}

TEST(TensorZip, RefusesADirectoryThatLies) {
  using zip::End;
  EXPECT_THAT(unzipping_with<End>([](End& end) { end.count = 60'000; }), refuses("lacks records"));
  EXPECT_THAT(unzipping_with<End>([](End& end) { end.directory_size = 1U << 31; }),
              refuses("outside itself"));
  EXPECT_THAT(unzipping_with<End>([](End& end) { end.directory_offset = zip::kSee64; }),
              refuses("outside itself"));
  EXPECT_THAT(unzipping_with<End>([](End& end) { end.directory_offset = 0; }), refuses("damaged"));
}

TEST(TensorZip, RefusesRecordsThatLie) {
  using Entry = zip::DirectoryEntry;
  using Local = zip::LocalHeader;
  EXPECT_THAT(unzipping_with<Entry>([](Entry& e) { e.header_offset = 0; }), refuses("overlap"));
  EXPECT_THAT(unzipping_with<Entry>([](Entry& e) { e.record.method = 8; }), refuses("compressed"));
  EXPECT_THAT(unzipping_with<Entry>([](Entry& e) { e.record.size = zip::kSee64; }), refuses("truncated"));
  EXPECT_THAT(unzipping_with<Entry>([](Entry& e) { e.record.size = e.record.stored_size = 99; }),
              refuses("outside"));
  EXPECT_THAT(unzipping_with<Local>([](Local& l) { l.record.extra_size = 60'000; }), refuses("outside"));
}

TEST(TensorZip, RefusesOtherArchives) {
  EXPECT_THAT([] { unzipped(archive_with({{"a/readme", ""}})); }, refuses("no data.pkl"));
  EXPECT_THAT([] { unzipped(archive_with({{"a/data.pkl", ""}, {"b/version", ""}})); }, refuses("one folder"));
  EXPECT_THAT([] { unzipped(archive_with({{"a/byteorder", "big"}})); }, refuses("little-endian"));
}

TEST(TensorZip, RefusesTensorsThatDoNotFitTheirRecord) {
  EXPECT_NO_THROW(Described()());
  EXPECT_THAT(Described{.key = "\x8c\x01x"}, refuses("lacks the record"));
  EXPECT_THAT(Described{.key = "\x8c\xff" + std::string(255, '0')}, refuses("lacks the record"));
  EXPECT_THAT(Described{.count = "K\x03"}, refuses("8 bytes for 3 elements"));
  EXPECT_THAT(Described{.shape = "K\x03\x85"}, refuses("takes 12 bytes"));
  EXPECT_THAT(Described{.shape = "J\xff\xff\xff\xff\x85"}, refuses("negative"));
  EXPECT_THAT(Described{.shape = "N"}, refuses("found None"));
  EXPECT_THAT(Described{.strides = "K\0\x85"s}, refuses("not dense"));
  EXPECT_THAT(Described{.offset = "K\x01"}, refuses("middle of its record"));
}

TEST(TensorZip, RefusesWhatATensorCouldNotKeep) {
  EXPECT_THAT(Described{.storage = "ctorch\nload\n"}, refuses("torch.load"));
  EXPECT_THAT(Described{.location = "\x8c\x04"s + "cuda"}, refuses("not on the CPU"));
  EXPECT_THAT(Described{.requires_grad = "\x88"}, refuses("gradient"));
  EXPECT_THAT(Described{.lazy_bits = "}\x8c\x03neg\x88s"}, refuses("negated view"));
  EXPECT_THAT((Described{.storage = "ctorch\nComplexFloatStorage\n",
                         .count = "K\x01",
                         .shape = "K\x01\x85",
                         .lazy_bits = "}\x8c\x04"s + "conj\x88s"}),
              refuses("conjugate"));
  EXPECT_THAT(Described{.lazy_bits = "NN"}, refuses("unknown arguments"));
}

}  // namespace
}  // namespace tensorcall::serde::test
