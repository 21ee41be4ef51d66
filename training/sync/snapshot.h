// One version of a model, and the messages that take a peer from one to another. A snapshot never changes
// once it is made, and shares unchanged tensors with the one before it, so any thread may read it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "training/sync/encodings.h"

namespace tensorcall::training {

// Names a version. The epoch tells a restarted server's versions from the old ones.
struct Stamp {
  std::uint64_t epoch = 0;
  std::uint64_t number = 0;

  bool operator==(const Stamp&) const = default;
};

// Stays with a tensor from version to version, wherever in the model it moves.
using TensorId = std::uint64_t;

// By the tensors' indices.
using Changes = std::map<std::size_t, Encoded>;

// What a peer lacks.
struct Patch {
  Stamp stamp;
  std::size_t count = 0;
  Changes changes;
  // Of the tensors that are new at their index.
  std::map<std::size_t, std::pair<Form, TensorId>> forms;
  // None or one.
  std::vector<Value> metadata;
  bool follows_missed_round = false;
};

struct Snapshot {
  // Throws SerializationError.
  Snapshot patched(const Patch& patch) const;
  TensorDict copy() const;

  Stamp stamp;
  Layout layout;
  // Empty for one that is tied.
  std::vector<Bytes> elements;
  Value metadata;
  std::vector<TensorId> ids;
};

// A snapshot on the server, which also knows when each part of it changed. So a peer that has missed any
// number of versions gets what it lacks, though the server keeps only the latest.
class Published : public Snapshot {
 public:
  explicit Published(std::uint64_t epoch) noexcept { stamp.epoch = epoch; }
  Published(const Published& before, const TensorDict& model, bool compress);

  Patch patch_for(Stamp held) const;

 private:
  struct History {
    // When it came to its index.
    std::uint64_t placed = 0;
    std::uint64_t changed = 0;
    // From the elements that it had from that version until `changed`.
    std::uint64_t delta_from = 0;
    std::optional<Encoded> delta;
  };

  std::vector<History> histories_;
  std::uint64_t metadata_changed_ = 0;
  TensorId last_id_ = 0;
};

// The row-major elements. It may be a view.
Bytes bytes_of(const Tensor& tensor);

namespace verb {

inline constexpr std::string_view kGet = "get";
inline constexpr std::string_view kOffer = "offer";
inline constexpr std::string_view kPut = "put";

}  // namespace verb

// The answer to an offer of an update.
enum class Admission : std::uint8_t { late = 0, send = 1, wait = 2 };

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
struct Converter<training::Encoded>
    : TupleOfMembers<training::Encoded, &training::Encoded::encoding, &training::Encoded::bytes> {};
template <>
struct Converter<training::Form>
    : TupleOfMembers<training::Form, &training::Form::name, &training::Form::dtype, &training::Form::shape,
                     &training::Form::tied_to> {};
template <>
struct Converter<training::Patch>
    : TupleOfMembers<training::Patch, &training::Patch::stamp, &training::Patch::count,
                     &training::Patch::changes, &training::Patch::forms, &training::Patch::metadata,
                     &training::Patch::follows_missed_round> {};

}  // namespace tensorcall
