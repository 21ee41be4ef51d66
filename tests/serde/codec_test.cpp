// The choice of mode, payload-only bodies, the preamble and checksums.
#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

Mode mode_for(const Arguments& values) { return read_preamble(encoded(values)).mode; }

Tensor every_other() { return {counting({8}).buffer(), DType::float32, {4}, {2}}; }

TEST(Choice, NothingAndLoneBytesArePayloadOnly) {
  EXPECT_EQ(mode_for({}), Mode::payload_only);
  EXPECT_EQ(mode_for({Bytes()}), Mode::payload_only);
  EXPECT_EQ(mode_for({Bytes("abc")}), Mode::payload_only);
}

TEST(Choice, FlatContainersOfDenseTensorsAreZipped) {
  EXPECT_EQ(mode_for({Value::list({counting({2})})}), Mode::tensor_zip);
  EXPECT_EQ(mode_for({Value::dict({{"a", counting({2})}})}), Mode::tensor_zip);
  EXPECT_EQ(mode_for({state_dict()}), Mode::tensor_zip);
}

TEST(Choice, AllElseIsPickledAndArrivesUnchanged) {
  const Tensor tensor = counting({2});
  for (const Arguments& values : std::vector<Arguments>{
           {Value()},
           {"text"},
           {Value::bytearray(Bytes("abc"))},
           {Bytes("a"), Bytes("b")},
           {tensor},
           {Value::list({})},
           {Value::dict({})},
           {Value::tuple({tensor})},
           {Value::list({tensor, 1})},
           {Value::list({Value::list({tensor})})},
           {Value::list({tensor}), Value::list({tensor})},
           {Value::dict({{1, tensor}})},
           {Value::list({every_other()})},
           {Value::list({counting({2}, DType::qint8)})},
           {Value::ordered_dict({{"a", tensor}}, {{"tag", Bytes("not for torch.load")}})},
       }) {
    EXPECT_EQ(mode_for(values), Mode::pickle) << testing::PrintToString(values);
    EXPECT_EQ(round_trip(values), values);
  }
}

TEST(Choice, AGivenTensorIsPickledAndItsPartKeepsTheOffer) {
  const Frame frame = encoded({Value::list({counting({2}), give(counting({2}))})});
  EXPECT_EQ(read_preamble(frame).mode, Mode::pickle);
  EXPECT_FALSE(frame.parts[0].buffer.storage()->offered());
  EXPECT_TRUE(frame.parts[1].buffer.storage()->offered());
}

TEST(ForcedMode, IsUsedWhereItCanHoldTheValues) {
  for (const auto& [mode, values] : std::vector<std::pair<Mode, Arguments>>{
           {Mode::pickle, {}},
           {Mode::pickle, {Bytes("abc")}},
           {Mode::pickle, {state_dict()}},
           {Mode::tensor_zip, {Value::list({})}},
           {Mode::tensor_zip, {Value::list({every_other()})}},
       }) {
    EXPECT_EQ(read_preamble(encoded(values, {mode})).mode, mode);
    EXPECT_EQ(round_trip(values, {mode}), values);
  }
}

TEST(ForcedMode, SaysWhyItCannotHoldTheValues) {
  EXPECT_THAT([] { encoded({"text"}, {Mode::payload_only}); }, refuses("a value of type str"));
  EXPECT_THAT([] { encoded({Bytes(), Bytes()}, {Mode::payload_only}); }, refuses("2 values"));
  EXPECT_THAT([] { encoded({}, {Mode::tensor_zip}); }, refuses("not exactly one value"));
  EXPECT_THAT([] { encoded({1}, {Mode::tensor_zip}); }, refuses("neither a list nor a dict"));
  EXPECT_THAT([] { encoded({Value::list({1})}, {Mode::tensor_zip}); }, refuses("other than a tensor"));
  EXPECT_THAT([] { encoded({Value::dict({{1, Tensor()}})}, {Mode::tensor_zip}); }, refuses("not text"));
}

TEST(PayloadOnly, AnAckIsOnlyThePreamble) {
  const Frame frame = encoded({});
  EXPECT_EQ(frame.size(), sizeof(Preamble));
  EXPECT_TRUE(frame.parts.empty());
  EXPECT_TRUE(round_trip({}).empty());
}

TEST(PayloadOnly, EmptyBytesDifferFromAnAck) { EXPECT_EQ(round_trip({Bytes()}), Arguments{Bytes()}); }

TEST(PayloadOnly, NeitherSideCopiesThePayload) {
  const Bytes payload("payload");
  const Frame frame = encoded({payload});
  EXPECT_EQ(frame.size(), sizeof(Preamble) + payload.size());
  EXPECT_EQ(decoded(frame).at(0).as<Bytes>().data(), payload.data());
}

TEST(Body, MustHaveThePartsOfItsMode) {
  EXPECT_THAT([] { decoded(frame_of(Mode::payload_only, "x")); }, refuses("more than its payload"));
  EXPECT_THAT([] { decoded(frame_of(Mode::payload_only, "", {{}, {}})); }, refuses("more than its payload"));
  EXPECT_THAT([] { decoded(frame_of(Mode::tensor_zip, "")); }, refuses("not one archive"));
}

TEST(Body, IsLimitedInSize) {
  const Frame frame = encoded({Bytes("12345678")});
  EXPECT_NO_THROW(decoded(frame, {.max_message_bytes = frame.size()}));
  EXPECT_THAT([&] { decoded(frame, {.max_message_bytes = frame.size() - 1}); }, refuses("max_message_bytes"));
}

TEST(ReadPreamble, ReturnsWhatWasWritten) {
  Frame frame;
  Preamble sent{.kind = Kind::reply, .id = 7, .function = function_id("f"), .remaining_us = 9, .credit = 11};
  encode(Arguments{1}, {}, sent, frame);
  write_preamble(sent, frame);
  const Preamble received = read_preamble(frame);
  EXPECT_EQ(std::memcmp(&received, &sent, sizeof sent), 0);
}

TEST(ReadPreamble, RefusesWhatItDoesNotKnow) {
  const auto reading = [](Preamble preamble) {
    return [preamble] {
      Frame frame = encoded({});
      write_preamble(preamble, frame);
      read_preamble(frame);
    };
  };
  EXPECT_THAT(reading({.version = 99}), refuses("wire version 99"));
  EXPECT_THAT(reading({.kind = Kind{200}}), refuses("unknown kind"));
  EXPECT_THAT(reading({.mode = Mode{3}}), refuses("unknown mode"));
  EXPECT_THAT(reading({.flags = 0x80}), refuses("unknown flags"));
  EXPECT_THAT(reading({.extension_bytes = 1}), refuses("truncated"));
  EXPECT_THAT(reading({.body_bytes = 1}), refuses("announces a body of 1 bytes"));
  EXPECT_THAT([] { read_preamble(Frame()); }, refuses("truncated"));
}

TEST(Extension, IsSkipped) {
  const std::string stream = stream_of(encoded({1, "two"}));
  Frame frame = frame_of(Mode::pickle, "later" + stream);
  write_preamble({.mode = Mode::pickle, .extension_bytes = 5, .body_bytes = stream.size()}, frame);
  EXPECT_EQ(decoded(frame), (Arguments{1, "two"}));
}

TEST(Checksums, CatchAFlippedBitInEveryModeAndOnlyWhenAskedFor) {
  const Tensor tensor = counting({1000});
  for (const Arguments& values : {Arguments{Bytes(tensor.buffer())}, {1, tensor}, {Value::list({tensor})}}) {
    const auto corrupted = [&](bool checksums) {
      Frame frame = delivered(encoded(values, {.checksums = checksums}));
      frame.parts[0].buffer.data()[2000] ^= std::byte{1};
      return decoded(frame);
    };
    EXPECT_EQ(round_trip(values, {.checksums = true}), values);
    EXPECT_THAT([&] { corrupted(true); }, refuses("checksum"));
    EXPECT_NE(corrupted(false), values);
  }
}

TEST(Checksums, CoverThePickleStream) {
  Frame frame = encoded({"some text"}, {.checksums = true});
  frame.head[sizeof(Preamble) + 6] ^= std::byte{1};
  EXPECT_THAT([&] { decoded(frame); }, refuses("checksum"));
}

TEST(Checksums, CoverAcksAndEmptyParts) {
  EXPECT_TRUE(round_trip({}, {.checksums = true}).empty());
  EXPECT_EQ(round_trip({1, Tensor()}, {.checksums = true}), (Arguments{1, Tensor()}));
}

}  // namespace
}  // namespace tensorcall::serde::test
