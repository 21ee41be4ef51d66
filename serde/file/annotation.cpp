#include "serde/file/annotation.h"

#include <tensorcall/detail/value_access.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde::file {
namespace {

using detail::ValueAccess;

class AnnotatedStorage final : public detail::Storage {
 public:
  AnnotatedStorage(Buffer owner, Annotation note) noexcept
      : memory(std::move(owner)), annotation(std::move(note)) {}

  bool can_be_given() const noexcept override { return false; }

  const Buffer memory;
  const Annotation annotation;
};

const Annotation& no_annotation() noexcept {
  static const Annotation kNone;
  return kNone;
}

const Value& required_elements(const Value& tensor) {
  const Value* elements = elements_of(tensor);
  if (elements == nullptr) refuse("it rebuilds a tensor from unknown arguments");
  return *elements;
}

Value with_memory_and_traits(const Value& tensor, Buffer memory, std::uint8_t traits) {
  const Value& elements = required_elements(tensor);
  const detail::TensorBody& old = ValueAccess::tensor(elements);
  auto body = detail::make_ref<const detail::TensorBody>(std::move(memory), old.dtype, old.shape, old.strides,
                                                         traits);
  Value changed = ValueAccess::make(Value::Kind::tensor, std::move(body));
  if (&elements == &tensor) return changed;
  std::vector<Value> parts = ValueAccess::sequence(tensor).items;
  parts[&elements - tensor.items().data()] = std::move(changed);
  return ValueAccess::tagged(ValueAccess::tag(tensor), std::move(parts));
}

}  // namespace

const Value* elements_of(const Value& tensor) noexcept {
  if (tensor.kind() == Value::Kind::tensor) return &tensor;
  const detail::Tag tag = ValueAccess::tag(tensor);
  if (tag != detail::Tag::sparse && tag != detail::Tag::quantized) return nullptr;
  const std::vector<Value>& parts = ValueAccess::sequence(tensor).items;
  const std::size_t at = tag == detail::Tag::sparse ? 2 : 0;
  return at < parts.size() && parts[at].kind() == Value::Kind::tensor ? &parts[at] : nullptr;
}

Value with_traits(const Value& tensor, std::uint8_t mask, std::uint8_t traits) {
  const detail::TensorBody& body = ValueAccess::tensor(required_elements(tensor));
  return with_memory_and_traits(tensor, body.buffer, (body.traits & ~mask) | traits);
}

Value with_annotation(const Value& tensor, Annotation annotation) {
  const detail::TensorBody& body = ValueAccess::tensor(required_elements(tensor));
  const auto* earlier = dynamic_cast<const AnnotatedStorage*>(body.buffer.storage());
  const Buffer& owner = earlier != nullptr ? earlier->memory : body.buffer;
  Buffer memory = owner.slice(body.buffer.data() - owner.data(), body.buffer.size());
  if (!annotation.attributes.is_none() || annotation.is_negated) {
    memory = Buffer(memory.data(), memory.size(),
                    detail::make_ref<AnnotatedStorage>(memory, std::move(annotation)), memory.device());
  }
  return with_memory_and_traits(tensor, std::move(memory), body.traits);
}

const Annotation& annotation_of(const Value& tensor) noexcept {
  const Value* elements = elements_of(tensor);
  return elements != nullptr ? annotation_of(ValueAccess::tensor(*elements)) : no_annotation();
}

// Another view that C++ makes of the same buffer has no traits, and is not the object that had attributes.
const Annotation& annotation_of(const detail::TensorBody& tensor) noexcept {
  const auto* storage = dynamic_cast<const AnnotatedStorage*>(tensor.buffer.storage());
  return storage != nullptr && (tensor.traits & detail::kTorch) != 0 ? storage->annotation : no_annotation();
}

}  // namespace tensorcall::serde::file
