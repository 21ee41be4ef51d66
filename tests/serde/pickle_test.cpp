// Plain data through pickle, and streams that no honest pickler writes.
#include <limits>

#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

using namespace std::string_literals;

// A message of one value, which these opcodes make.
std::string message(const std::string& opcodes) { return "\x80\x05" + opcodes + "\x85."; }

auto unpickling(const std::string& opcodes, const Limits& limits = {}) {
  return [=] { unpickled(message(opcodes), limits); };
}

// With one buffer of 8 bytes.
auto describing(const std::string& id, const std::string& more = "") {
  return [=] {
    const std::string opcodes = "C" + std::string(1, static_cast<char>(id.size())) + id + "Q" + more;
    decoded(frame_of(Mode::pickle, message(opcodes), {Buffer::allocate(8)}));
  };
}

Value nested(int depth) {
  Value value;
  while (depth-- != 0) value = Value::list({value});
  return value;
}

TEST(Pickle, RoundTripsPlainData) { EXPECT_EQ(round_trip(plain_data()), plain_data()); }

TEST(Pickle, KeepsTheSignOfZeroAndNaN) {
  const Arguments arrived = round_trip({-0.0, std::numeric_limits<double>::quiet_NaN()});
  EXPECT_TRUE(std::signbit(arrived[0].as<double>()));
  EXPECT_TRUE(std::isnan(arrived[1].as<double>()));
}

TEST(Pickle, RefusesInvalidTextOnBothSides) {
  for (const std::string& text : {"\xff"s, "\x80"s, "\xc3"s, "\xc3("s, "\xc0\xaf"s, "\xe0\x80\xaf"s,
                                  "\xf4\x90\x80\x80"s, "long enough \xe2\x82"s}) {
    EXPECT_THAT([&] { encoded({text}); }, refuses("tc::Bytes"));
    EXPECT_THAT(unpickling("\x8c"s + static_cast<char>(text.size()) + text), refuses("UTF-8"));
  }
}

TEST(Pickle, WritesNoNestingThatCouldOverflowTheStack) {
  EXPECT_EQ(decoded(encoded({nested(1000)}), {.max_depth = 1000}), Arguments{nested(1000)});
  EXPECT_THAT([] { encoded({nested(1001)}); }, refuses("nests more than 1000"));
}

TEST(Pickle, LongListsAndDictsAreWholeAcrossBatches) {
  for (const int size : {999, 1000, 1001, 2000, 2500}) {
    std::vector<Value> items;
    std::vector<Value::Entry> entries;
    for (int i = 0; i < size; ++i) {
      items.emplace_back(-i);
      entries.emplace_back(i, -i);
    }
    const Arguments values = {Value::list(items), Value::dict(entries)};
    EXPECT_EQ(round_trip(values), values) << size;
  }
}

TEST(PickleReader, NamesTheGlobalsThatItRefuses) {
  EXPECT_THAT(unpickling("cposix\ngetpid\n)R"), refuses("posix.getpid"));
  EXPECT_THAT(unpickling("\x8c\x08"s + "builtins\x8c\x03len\x93"), refuses("builtins.len"));
  EXPECT_THAT(unpickling("ctorch._utils\n_rebuild_tensor_v2\n"), refuses("torch._utils._rebuild_tensor_v2"));
}

TEST(PickleReader, CallsBuiltinsOnlyAsAPicklerWould) {
  EXPECT_THAT(unpickling("cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R"), refuses("arguments"));
  EXPECT_THAT(unpickling("cbuiltins\nset\n\x8f\x85R"), refuses("arguments"));
  EXPECT_THAT(unpickling("c_codecs\nencode\n\x8c\x01x\x8c\x03hex\x86R"), refuses("Latin-1"));
  EXPECT_THAT(unpickling("c_codecs\nencode\n\x8c\x03☃\x8c\x06latin1\x86R"), refuses("Latin-1"));
  EXPECT_THAT(unpickling("N)R"), refuses("not a function"));
  EXPECT_THAT(unpickling("cbuiltins\nset\n"), refuses("as a value"));
  EXPECT_THAT(unpickling("]cbuiltins\nset\na"), refuses("as a value"));
}

TEST(PickleReader, RefusesCycles) {
  EXPECT_THAT(unpickling("]\x94h\0a"s), refuses("contains itself"));
  EXPECT_THAT(unpickling("}\x94N]h\0as"s), refuses("contains itself"));
  EXPECT_THAT(unpickling("ccollections\nOrderedDict\n)R\x94}Nh\0sb"s), refuses("contains itself"));
  // Filling a second reference would change the container behind the first one's back.
  EXPECT_THAT(unpickling("]\x94h\0Na\x86"s), refuses("contains itself"));
}

TEST(PickleReader, RefusesLengthsBeyondTheInput) {
  for (const char* opcode : {"B", "X", "\x8b", "\x8d", "\x8e", "\x95", "\x96"}) {
    EXPECT_THAT(unpickling(opcode + repeated("\xff", 8)), refuses("truncated"));
  }
}

TEST(PickleReader, TakesAHugeMemoKeyWithoutAHugeMemo) {
  EXPECT_EQ(unpickled(message("K\x07r\xff\xff\xff\xffj\xff\xff\xff\xff\x86")),
            Arguments{Value::tuple({7, 7})});
}

TEST(PickleReader, RefusesMisuseOfTheMemo) {
  EXPECT_THAT(unpickling("h\x01"), refuses("memo entry 1"));
  EXPECT_THAT(unpickling("Nq\x05Nq\x04\x86"), refuses("ascend"));
  EXPECT_THAT(unpickling("N\x94\x94"), refuses("twice"));
}

TEST(PickleReader, RefusesMisuseOfTheStack) {
  EXPECT_THAT(unpickling("\x86"), refuses("takes more"));
  EXPECT_THAT(unpickling("](Na"), refuses("takes more"));
  EXPECT_THAT(unpickling("Nt"), refuses("mark"));
  EXPECT_THAT(unpickling("}Na"), refuses("has dict where it needs list"));
  EXPECT_THAT(unpickling("}(Nu"), refuses("key without a value"));
  EXPECT_THAT(unpickling("}}b"), refuses("OrderedDict"));
}

TEST(PickleReader, NeedsExactlyOneTupleOfAKnownProtocol) {
  EXPECT_THAT([] { unpickled("(t."); }, refuses("protocol 2 or later"));
  EXPECT_THAT([] { unpickled("\x80\x06)."); }, refuses("protocol 6"));
  EXPECT_THAT([] { unpickled("\x80\x05N."); }, refuses("one tuple"));
  EXPECT_THAT([] { unpickled("\x80\x05N)."); }, refuses("one tuple"));
  EXPECT_THAT([] { unpickled("\x80\x05).N"); }, refuses("one tuple"));
  EXPECT_THAT(unpickling("I1\n"), refuses("opcode 0x49"));
}

TEST(PickleLimits, Depth) {
  EXPECT_NO_THROW(decoded(encoded({nested(5)}), {.max_depth = 5}));
  EXPECT_THAT([] { decoded(encoded({nested(6)}), {.max_depth = 5}); }, refuses("max_depth"));
  EXPECT_THAT(unpickling(repeated("(", 100'000)), refuses("max_depth"));
  EXPECT_THAT(unpickling("N" + repeated("\x85", 100'000), {.max_depth = ~0U}), refuses("max_depth"));
}

TEST(PickleLimits, DepthCountsThroughReferences) {
  const std::string twice = "]]a\x94h\0\x85\x86"s;  // ([[]], ([[]],))
  EXPECT_NO_THROW(unpickling(twice, {.max_depth = 4})());
  EXPECT_THAT(unpickling(twice, {.max_depth = 3}), refuses("max_depth"));
}

TEST(PickleLimits, Values) {
  const Frame frame = encoded({Value::list({1, 2, 3}), 4});
  EXPECT_NO_THROW(decoded(frame, {.max_values = 5}));
  EXPECT_THAT([&] { decoded(frame, {.max_values = 4}); }, refuses("max_values"));
}

TEST(PickleLimits, ReferencesCountAsWhatTheyExpandTo) {
  // Each tuple holds the one before it twice.
  std::string doubling = "N\x94";
  for (char key = 0; key != 100; ++key) doubling += "h"s + key + "\x86\x94";
  EXPECT_THAT(unpickling(doubling), refuses("max_values"));
  EXPECT_THAT(unpickling(doubling, {.max_values = ~std::uint64_t{0}}), refuses("max_values"));

  const std::string echoes = "](\x8c\xc8" + std::string(200, 'x') + "\x94" + repeated("h\0"s, 9) + "e";
  EXPECT_NO_THROW(unpickling(echoes, {.max_metadata_bytes = 2000})());
  EXPECT_THAT(unpickling(echoes, {.max_metadata_bytes = 1999}), refuses("max_metadata_bytes"));
}

// A descriptor is: flags, buffer, dtype (11 is float32), rank, extents, strides.
TEST(Descriptor, MustFitItsBufferExactly) {
  EXPECT_NO_THROW(describing("\0\0\x0b\x01\x02"s)());
  EXPECT_THAT(describing("\0\0\x0b\x01\x01"s), refuses("describes 4 bytes"));
  EXPECT_THAT(describing("\0\0\x0b\x01\x03"s), refuses("takes 12 bytes"));
  EXPECT_THAT(describing("\x04\0\x09"s), refuses("describes 9 bytes"));
  EXPECT_THAT(describing("\0\x01\x0b\x01\x02"s), refuses("buffer 1 of 1"));
}

TEST(Descriptor, MustBeWellFormed) {
  EXPECT_THAT(describing("\x80\x20\0\x0b\x01\x02"s), refuses("unknown flags"));
  EXPECT_THAT(describing("\0\0\xc8\x01\x02"s), refuses("unknown dtype"));
  EXPECT_THAT(describing("\0\0\x0b\x41"s), refuses("65 dimensions"));
  EXPECT_THAT(describing("\0\0\x0b\x02\x02"s), refuses("truncated"));
  EXPECT_THAT(describing("\0\0\x0b\x01\x02\x02"s), refuses("too long"));
  EXPECT_THAT(describing("\0\0\x0b\x01"s + repeated("\xff", 8) + "\x7f"), refuses("too large"));
  EXPECT_THAT(describing("\0\0\x0b\x01"s + repeated("\xff", 10)), refuses("63 bits"));
  EXPECT_THAT(describing("\x01\0\x0b\x01\x02\0"s), refuses("not dense"));
}

TEST(Descriptor, CannotTakeABufferTwiceUnlessItIsTied) {
  EXPECT_NO_THROW(describing("\x02\0\x0b\x01\x02"s, "C\x05\x02\0\x0b\x01\x02Q\x86"s)());
  EXPECT_THAT(describing("\0\0\x0b\x01\x02"s, "C\x05\0\0\x0b\x01\x02Q\x86"s), refuses("its memory has 0"));
}

}  // namespace
}  // namespace tensorcall::serde::test
