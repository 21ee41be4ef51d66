#include "serde/control/control.h"

#include "serde/bytes/byte_io.h"
#include "serde/control_types.h"
#include "tests/serde/support.h"

namespace tensorcall::serde::test {
namespace {

wire::Roster roster_of_two() {
  wire::Roster roster;
  roster.members.resize(2);
  roster.members[1].rank = 1;
  roster.members[1].name = "trainer";
  roster.members[1].addresses.emplace_back().port = 4000;
  return roster;
}

TEST(Control, RoundTrips) {
  EXPECT_TRUE(from_thrift<wire::Roster>(bytes_of(to_thrift(roster_of_two()))) == roster_of_two());
}

TEST(Control, SkipsFieldsOfALaterVersion) {
  wire::Refusal later;
  later.reason = "a field that Arrived lacks";
  EXPECT_NO_THROW(from_thrift<wire::Arrived>(bytes_of(to_thrift(later))));
}

// Thrift's own enums cannot hold numbers beyond their range, which UBSan would report here.
TEST(Control, KeepsEnumeratorsOfALaterVersion) {
  using namespace std::string_view_literals;
  EXPECT_EQ(from_thrift<wire::Failure>(bytes_of("\x15\x7e\0"sv)).kind, 63);
  EXPECT_EQ(from_thrift<wire::Member>(bytes_of("\x55\x7e\0"sv)).state, 63);
}

TEST(Control, RefusesEveryTruncation) {
  const std::string whole = to_thrift(roster_of_two());
  for (std::size_t size = 0; size != whole.size(); ++size) {
    EXPECT_THROW(from_thrift<wire::Roster>(bytes_of(whole).first(size)), SerializationError) << size;
  }
}

TEST(Control, RefusesLengthsBeyondTheInputBeforeAllocating) {
  // Field 1 as a list of 2^31 - 1 structs, and as a string of as many bytes.
  EXPECT_THAT([] { from_thrift<wire::Roster>(bytes_of("\x19\xfc\xff\xff\xff\xff\x07")); },
              refuses("size limit"));
  EXPECT_THAT([] { from_thrift<wire::Refusal>(bytes_of("\x18\xff\xff\xff\xff\x07")); },
              refuses("size limit"));
}

TEST(Control, RefusesDeepNesting) {
  EXPECT_THAT([] { from_thrift<wire::Round>(bytes_of(repeated("\x1c", 100'000))); }, refuses("depth limit"));
}

}  // namespace
}  // namespace tensorcall::serde::test
