// What the ranks of a ModelSync say to each other. docs/wire-format.md has the conversation.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "training/sync/box.h"
#include "training/sync/digest.h"
#include "training/sync/encodings.h"

namespace tensorcall::training {

namespace sync_verb {

// A pull's, on a publisher.
inline constexpr std::string_view kOpen = "open";
inline constexpr std::string_view kLayout = "layout";
inline constexpr std::string_view kList = "list";
inline constexpr std::string_view kJoin = "join";
inline constexpr std::string_view kNext = "next";
inline constexpr std::string_view kRead = "read";
inline constexpr std::string_view kReport = "report";
inline constexpr std::string_view kClose = "close";
// A pull's, for a live version.
inline constexpr std::string_view kAttach = "attach";
inline constexpr std::string_view kFill = "fill";
inline constexpr std::string_view kDetach = "detach";
inline constexpr std::string_view kKeep = "keep";
// A push's.
inline constexpr std::string_view kOffer = "offer";
inline constexpr std::string_view kPut = "put";

}  // namespace sync_verb

// Names a version. The epoch tells a restarted publisher's versions from the old ones.
struct Stamp {
  std::uint64_t epoch = 0;
  std::uint64_t number = 0;

  bool operator==(const Stamp&) const = default;
};

// A version, which its publisher keeps until the lease is closed.
struct Opened {
  Stamp stamp;
  // 0 for a live version that has not been copied.
  std::uint64_t lease = 0;
  // The last version that changed the layout or the metadata.
  std::uint64_t described = 0;
  bool compresses = false;
  bool follows_missed_round = false;
  bool is_live = false;
};

// What a reader learns of a live version.
struct LiveLayout {
  std::uint64_t reader = 0;
  Layout layout;
  Value metadata;
  // By tensor, as `device_number` gives them.
  std::vector<int> devices;
};

struct LayoutPatch {
  std::size_t count = 0;
  // Of the tensors that are new at their index.
  std::map<std::size_t, Form> forms;
  // None or one.
  std::vector<Value> metadata;
};

// Part of a publisher's tensor, which a receiver wants.
struct Piece {
  std::size_t tensor = 0;
  Box box;

  bool operator==(const Piece&) const = default;
};

// Unset means all of each tensor.
using Selection = std::optional<std::vector<Piece>>;

// A block that has changed since the receiver's version.
struct Listed {
  std::uint32_t block = 0;
  // About what its delta takes, or 0 if there is none.
  std::uint32_t delta_size = 0;
  Digest digest;
};

struct Wanted {
  std::uint32_t block = 0;
  std::uint32_t is_delta = 0;
};

// Where to get a parcel: from a receiver's relay or, if that is 0, from the publisher.
struct Holder {
  int rank = 0;
  std::uint64_t relay = 0;

  auto operator<=>(const Holder&) const = default;  // NOLINT(modernize-use-nullptr): a false finding
};

struct Assignment {
  std::size_t parcel = 0;
  Holder holder;
};

// An update, by the tensors' indices.
using Changes = std::map<std::size_t, EncodedBlock>;

// The answer to an offer of an update.
enum class Admission : std::uint8_t { late = 0, send = 1, wait = 2 };

// Long lists travel as the bytes of their records.
template <class Record>
Bytes as_bytes(const std::vector<Record>& records) {
  static_assert(std::has_unique_object_representations_v<Record>);
  return Bytes(std::as_bytes(std::span(records)));
}

template <class Record>
std::vector<Record> as_records(const Bytes& bytes) {
  std::vector<Record> records(bytes.size() / sizeof(Record));
  if (!records.empty()) std::memcpy(records.data(), bytes.data(), records.size() * sizeof(Record));
  return records;
}

}  // namespace tensorcall::training

namespace tensorcall {

// Sends the members of a struct as a tuple.
template <class T, auto... kMembers>
struct TupleOfMembers {
  static Value to_value(const T& value) { return Value::tuple({Value::from(value.*kMembers)...}); }
  static T from_value(Value&& value) {
    T result;
    std::tie(result.*kMembers...) =
        std::move(value).as<std::tuple<std::remove_reference_t<decltype(result.*kMembers)>...>>();
    return result;
  }
};

template <>
struct Converter<training::Stamp>
    : TupleOfMembers<training::Stamp, &training::Stamp::epoch, &training::Stamp::number> {};
template <>
struct Converter<training::Opened>
    : TupleOfMembers<training::Opened, &training::Opened::stamp, &training::Opened::lease,
                     &training::Opened::described, &training::Opened::compresses,
                     &training::Opened::follows_missed_round, &training::Opened::is_live> {};
template <>
struct Converter<training::EncodedBlock>
    : TupleOfMembers<training::EncodedBlock, &training::EncodedBlock::encoding,
                     &training::EncodedBlock::bytes> {};
template <>
struct Converter<training::Slice>
    : TupleOfMembers<training::Slice, &training::Slice::offset, &training::Slice::full_shape> {};
template <>
struct Converter<training::Form>
    : TupleOfMembers<training::Form, &training::Form::name, &training::Form::dtype, &training::Form::shape,
                     &training::Form::tied_to, &training::Form::slice> {};
template <>
struct Converter<training::LayoutPatch>
    : TupleOfMembers<training::LayoutPatch, &training::LayoutPatch::count, &training::LayoutPatch::forms,
                     &training::LayoutPatch::metadata> {};
template <>
struct Converter<training::LiveLayout>
    : TupleOfMembers<training::LiveLayout, &training::LiveLayout::reader, &training::LiveLayout::layout,
                     &training::LiveLayout::metadata, &training::LiveLayout::devices> {};
template <>
struct Converter<training::Box>
    : TupleOfMembers<training::Box, &training::Box::start, &training::Box::extent> {};
template <>
struct Converter<training::Piece>
    : TupleOfMembers<training::Piece, &training::Piece::tensor, &training::Piece::box> {};
template <>
struct Converter<training::Holder>
    : TupleOfMembers<training::Holder, &training::Holder::rank, &training::Holder::relay> {};
template <>
struct Converter<training::Assignment>
    : TupleOfMembers<training::Assignment, &training::Assignment::parcel, &training::Assignment::holder> {};

}  // namespace tensorcall
