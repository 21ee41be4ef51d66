#include "rpc/references/message_references.h"

#include "serde/bytes/byte_io.h"
#include "serde/codec.h"
#include "serde/control/control.h"
#include "serde/control_types.h"

namespace tensorcall::rpc {
namespace {

wire::Reference to_wire(const detail::ReferenceBody& reference) {
  wire::Reference message;
  message.owner = reference.id.owner;
  message.creator = reference.id.creator;
  message.number = reference.id.number;
  message.owner_rank = reference.owner_rank;
  return message;
}

ReferenceId id_of(const wire::Reference& message) noexcept {
  return {std::uint64_t(message.owner), std::uint64_t(message.creator), std::uint64_t(message.number)};
}

}  // namespace

void MessageReferences::load(const References& references, const Value* result, std::string_view function,
                             serde::Preamble& preamble, Frame& frame) const {
  wire::Extension extension;
  for (const Value& each : listed) extension.references.push_back(to_wire(references.require_own(each)));
  if (!subject.is_none()) extension.__set_subject(to_wire(references.require_own(subject)));
  if (result != nullptr) {
    extension.__set_result(to_wire(references.require_own(*result)));
    extension.__set_maker(std::string(function));
  }
  serde::add_extension(serde::bytes_of(serde::to_thrift(extension)), preamble, frame);
}

detail::Ref<MessageReferences> MessageReferences::unload(References& references,
                                                         const serde::Preamble& preamble, const Frame& frame,
                                                         const Limits& limits,
                                                         const std::function<Receipt()>& acknowledge) {
  const auto extension = serde::from_thrift<wire::Extension>(
      serde::ByteSpan(frame.head).subspan(sizeof preamble, preamble.extension_bytes), limits.max_tensors);
  auto refs = detail::make_ref<MessageReferences>();
  const Receipt receipt = extension.references.empty() ? nullptr : acknowledge();
  for (const wire::Reference& each : extension.references)
    refs->listed.push_back(references.receive(id_of(each), each.owner_rank, receipt));

  const auto is_foreign = [&](const wire::Reference& each) {
    return id_of(each).owner != references.incarnation();
  };
  refs->is_misdirected = (extension.__isset.subject && is_foreign(extension.subject)) ||
                         (extension.__isset.result && is_foreign(extension.result));
  if (refs->is_misdirected) return refs;
  if (extension.__isset.subject)
    refs->subject = references.receive(id_of(extension.subject), extension.subject.owner_rank, nullptr);
  if (extension.__isset.result) {
    refs->maker = std::make_unique<References::Maker>(references.shared_from_this(), id_of(extension.result),
                                                      extension.maker);
  }
  return refs;
}

}  // namespace tensorcall::rpc
