#include "serde/extension.h"

#include <cstring>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {
namespace {

struct ExtensionHead {
  static constexpr std::uint32_t kSubject = 1;
  static constexpr std::uint32_t kResult = 2;
  static constexpr std::uint32_t kMethod = 4;

  std::uint32_t flags;
  std::uint32_t reference_count;
  std::uint64_t chain;
};

}  // namespace

Extension Extension::read(ByteSpan bytes) {
  Cursor input(bytes);
  const auto head = input.read<ExtensionHead>();
  Extension extension{.is_for_method = (head.flags & ExtensionHead::kMethod) != 0, .chain = head.chain};
  if ((head.flags & ExtensionHead::kSubject) != 0) extension.subject = input.read<Reference>();
  if ((head.flags & ExtensionHead::kResult) != 0) extension.result = input.read<Reference>();
  input.need(std::uint64_t{head.reference_count} * sizeof(Reference));
  extension.references.resize(head.reference_count);
  for (Reference& each : extension.references) each = input.read<Reference>();
  extension.maker = chars_of(input.rest());
  return extension;
}

void Extension::add_to(Preamble& preamble, Frame& frame) const {
  const ExtensionHead head{(subject ? ExtensionHead::kSubject : 0) | (result ? ExtensionHead::kResult : 0) |
                               (is_for_method ? ExtensionHead::kMethod : 0),
                           static_cast<std::uint32_t>(references.size()), chain};
  const std::size_t count = references.size() + (subject ? 1 : 0) + (result ? 1 : 0);
  const std::size_t size = sizeof head + count * sizeof(Reference) + maker.size();
  const std::size_t body = frame.head.size() - sizeof preamble;
  extend(frame.head, size);
  std::byte* out = frame.head.data() + sizeof preamble;
  std::memmove(out + size, out, body);
  const auto write = [&](const auto& field) {
    std::memcpy(std::exchange(out, out + sizeof field), &field, sizeof field);
  };
  write(head);
  if (subject) write(*subject);
  if (result) write(*result);
  for (const Reference& each : references) write(each);
  std::ranges::copy(bytes_of(maker), out);
  preamble.extension_bytes = static_cast<std::uint32_t>(size);
}

}  // namespace tensorcall::serde
