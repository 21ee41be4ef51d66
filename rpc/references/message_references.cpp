#include "rpc/references/message_references.h"

#include "serde/bytes/byte_io.h"
#include "serde/extension.h"

namespace tensorcall::rpc {
namespace {

using serde::Extension;

Extension::Reference to_wire(const detail::ReferenceBody& reference) noexcept {
  return {reference.id.owner, reference.id.creator, reference.id.number, reference.owner_rank};
}

ReferenceId id_of(const Extension::Reference& each) noexcept {
  return {each.owner, each.creator, each.number};
}

}  // namespace

void MessageReferences::encode(const References& references, const Value* result, std::string_view function,
                               serde::Preamble& preamble, Frame& frame) const {
  Extension extension{.is_for_method = is_for_method, .chain = chain};
  for (const Value& each : listed) extension.references.push_back(to_wire(references.require_own(each)));
  if (!subject.is_none()) extension.subject = to_wire(references.require_own(subject));
  if (result != nullptr) {
    extension.result = to_wire(references.require_own(*result));
    extension.maker = function;
  }
  extension.add_to(preamble, frame);
}

detail::Ref<MessageReferences> MessageReferences::decode(
    References& references, const serde::Preamble& preamble, const Frame& frame, const Limits& limits,
    const std::function<Acknowledgement()>& acknowledge) {
  const auto extension =
      Extension::read(serde::ByteSpan(frame.head).subspan(sizeof preamble, preamble.extension_bytes));
  serde::check_limit(extension.references.size(), limits.max_tensors, "max_tensors");
  const auto receive = [&](const Extension::Reference& each, const Acknowledgement& ack) {
    return references.receive(id_of(each), static_cast<int>(each.owner_rank), ack);
  };
  auto refs = detail::make_ref<MessageReferences>();
  refs->is_for_method = extension.is_for_method;
  refs->chain = extension.chain;
  const Acknowledgement ack = extension.references.empty() ? nullptr : acknowledge();
  for (const Extension::Reference& each : extension.references) refs->listed.push_back(receive(each, ack));

  const auto is_foreign = [&](const auto& each) { return each && each->owner != references.incarnation(); };
  refs->is_misdirected = is_foreign(extension.subject) || is_foreign(extension.result);
  if (refs->is_misdirected) return refs;
  if (extension.subject) refs->subject = receive(*extension.subject, nullptr);
  if (extension.result) {
    refs->maker = std::make_unique<References::Maker>(references.shared_from_this(), id_of(*extension.result),
                                                      std::string(extension.maker));
  }
  return refs;
}

}  // namespace tensorcall::rpc
