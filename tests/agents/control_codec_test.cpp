// How membership's messages are encoded.

#include "agents/membership/control_codec.h"

#include <gtest/gtest.h>

#include <tensorcall/error.h>

#include "serde/control/control.h"

namespace tensorcall::test {
namespace {

wire::Control roster_of(int size) {
  wire::Roster roster;
  for (int rank = 0; rank < size; ++rank) {
    roster.members.emplace_back().rank = rank;
    roster.members.back().name = "worker" + std::to_string(rank);
  }
  wire::Control message;
  message.__set_roster(roster);
  return message;
}

TEST(ControlCodec, CompressesOnlyALargeMessage) {
  EXPECT_EQ(agents::encode_control(roster_of(2)), serde::to_thrift(roster_of(2)));
  const std::string bytes = agents::encode_control(roster_of(1000));
  EXPECT_LT(bytes.size(), serde::to_thrift(roster_of(1000)).size() / 2);
  EXPECT_TRUE(agents::decode_control(bytes) == roster_of(1000));
}

TEST(ControlCodec, RefusesACompressedMessageOfTheWrongSize) {
  const std::string bytes = agents::encode_control(roster_of(1000));
  const auto sound = serde::from_thrift<wire::Control>(std::as_bytes(std::span(bytes)));
  for (const std::int32_t size : {-1, 0, sound.deflated.size - 1, sound.deflated.size + 1, INT32_MAX}) {
    wire::Control message = sound;
    message.deflated.size = size;
    EXPECT_THROW(agents::decode_control(serde::to_thrift(message)), SerializationError) << size;
  }
  wire::Control cut_short = sound;
  cut_short.deflated.bytes.resize(sound.deflated.bytes.size() / 2);
  EXPECT_THROW(agents::decode_control(serde::to_thrift(cut_short)), SerializationError);
}

}  // namespace
}  // namespace tensorcall::test
