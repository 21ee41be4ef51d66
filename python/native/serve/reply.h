// A Python object as the answer to a call. It holds what the object's tensors hold when it is made, which
// keeps the GIL, so that `with lock: return weights` gives one version of them. Needs the GIL.
#pragma once

#include <optional>

#include "python/native/convert/from_python.h"
#include "rpc/server/answer.h"

namespace tensorcall::python {

class Reply {
 public:
  // With one more reference to `result` than the caller's own, it counts as reachable. `has_turn` says that a
  // serial function's turn lasts until it is written, so that nothing is copied. `classes` must outlive it.
  Reply(rpc::Answer& answer, nb::handle result, nb::handle classes, bool has_turn);

  // For one that is sent later: counts its copy against the bound on replies.
  void park();
  // Once. It answers with a failure if the result cannot be sent.
  void send();
  // In its place, for a generator.
  detail::AfterItem send_as_item();
  // In its place too. `then` runs without the GIL, once the reply is written.
  void send_without_waiting(std::unique_ptr<detail::Task> then);

 private:
  template <class Work>
  void unless_it_fails(Work work);
  bool must_copy() const noexcept { return !has_turn_ && answer_.wants_result(); }
  void take(nb::handle result);
  // Returns false for a result that takes Python code to convert, and so needs a snapshot.
  bool take_if_common(nb::handle result);
  void take_with(Snapshot snapshot, nb::handle result);
  void capture(const Value& value, const Exposure& exposure);
  void take_rows(nb::handle result);
  void take(const rpc::Encoded& encoded);

  rpc::Answer& answer_;
  const nb::handle classes_;
  const bool has_turn_;
  // Its copies are those of an Encoded, which any number of replies share.
  bool is_shared_encoding_ = false;
  Value value_;
  std::optional<rpc::Encoded> captured_;
  std::optional<rpc::Failure> failure_;
};

}  // namespace tensorcall::python
