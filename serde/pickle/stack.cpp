#include "serde/pickle/stack.h"

#include <tensorcall/detail/value_access.h>

namespace tensorcall::serde {
namespace {

using Access = detail::ValueAccess;

// Marks that open no container: the message's own tuple, and the argument lists that rebuild a tensor.
constexpr std::size_t kSpareMarks = 3;

Value& expect(Slot& slot, Value::Kind kind) {
  if (slot.data().kind() != kind) {
    refuse("the pickle has {} where it needs {}", to_string(slot.value.kind()), to_string(kind));
  }
  return slot.value;
}

}  // namespace

// Python fills large containers in batches, so reserving for each batch would take quadratic time. The first
// that begins with a whole batch of tensors probably gets all of them.
template <class T>
void PickleStack::reserve_if_empty(std::vector<T>& contents, std::size_t count) {
  if (!contents.empty()) return;
  const bool gets_all = count == kPickleBatch && slots_.back().value.kind() == Value::Kind::tensor;
  contents.reserve(gets_all ? std::max(count, std::exchange(expected_tensors_, 0)) : count);
}

void PickleStack::push_mark() {
  if (marks_.size() >= kSpareMarks) check_depth(marks_.size() + 1 - kSpareMarks);
  marks_.push_back(slots_.size());
}

std::size_t PickleStack::pop_mark() {
  if (marks_.empty()) refuse("the pickle closes a mark that it has not opened");
  const std::size_t count = slots_.size() - marks_.back();
  marks_.pop_back();
  return count;
}

void PickleStack::grow(Slot& container, std::span<const Slot> contents, std::uint32_t levels) {
  std::uint32_t depth = container.depth;
  for (const Slot& each : contents) {
    container.values += each.values;
    container.bytes += each.bytes;
    depth = std::max(depth, each.depth + levels);
  }
  check_depth(depth);
  container.depth = static_cast<std::uint16_t>(depth);
  if (container.memo == Slot::kNoMemo) return;
  Memo& memo = memo_[container.memo];
  if (memo.fetched) refuse("the pickle holds a container that contains itself, which a Value cannot");
  memo.slot = container;
}

void PickleStack::collect(std::size_t count, Value::Kind kind) {
  push_container(Access::make(kind, detail::make_ref<const detail::SequenceBody>(std::vector<Value>())));
  const std::span<Slot> slots = top(count + 1);
  Slot container = std::move(slots.back());
  grow(container, slots.first(count));
  std::vector<Value>& items = Access::sequence(container.value).items;
  items.reserve(count);
  for (Slot& item : slots.first(count)) items.push_back(std::move(item.data()));
  slots.front() = std::move(container);
  pop(count);
}

void PickleStack::append(std::size_t count, Value::Kind kind) {
  const std::span<Slot> slots = top(count + 1);
  std::vector<Value>& items = Access::sequence(expect(slots[0], kind)).items;
  grow(slots[0], slots.subspan(1));
  reserve_if_empty(items, count);
  for (Slot& item : slots.subspan(1)) items.push_back(std::move(item.data()));
  pop(count);
}

void PickleStack::set_items(std::size_t count) {
  if (count % 2 != 0) refuse("the pickle gives a dict a key without a value");
  const std::span<Slot> slots = top(count + 1);
  if (slots[0].data().kind() != Value::Kind::ordered_dict) expect(slots[0], Value::Kind::dict);
  std::vector<Value::Entry>& entries = Access::dict(slots[0].value).entries;
  grow(slots[0], slots.subspan(1));
  reserve_if_empty(entries, count / 2);
  for (std::size_t i = 1; i < count; i += 2) {
    entries.emplace_back(std::move(slots[i].data()), std::move(slots[i + 1].data()));
  }
  pop(count);
}

void PickleStack::set_attributes() {
  const std::span<Slot> slots = top(2);
  std::vector<Value::Entry>& attributes =
      Access::dict(expect(slots[0], Value::Kind::ordered_dict)).attributes;
  const auto entries = expect(slots[1], Value::Kind::dict).entries();
  grow(slots[0], slots.subspan(1), 0);
  attributes.insert(attributes.end(), entries.begin(), entries.end());
  pop(1);
}

void PickleStack::replace(std::size_t count, Slot&& result) {
  const std::span<Slot> slots = top(count);
  Slot replacement(std::move(result));
  // A tensor keeps none of its arguments. Any other result holds at most what they do.
  if (replacement.value.kind() != Value::Kind::tensor) {
    replacement.depth = replacement.value.kind() >= Value::Kind::list ? 1 : 0;
    grow(replacement, slots.subspan(1), Access::tag(replacement.value) != detail::Tag::none ? 1 : 0);
  }
  slots.front() = std::move(replacement);
  pop(count - 1);
}

void PickleStack::rebuild(Value&& result) {
  const std::uint32_t memo = top(2)[0].memo;
  replace(2, Slot(std::move(result)));
  slots_.back().memo = memo;
  if (memo != Slot::kNoMemo) memo_[memo].slot = slots_.back();
}

void PickleStack::use_key(std::uint64_t key) {
  if (key < next_key_) refuse("the pickle's memo keys do not ascend");
  next_key_ = key + 1;
}

void PickleStack::memoize() {
  Slot& slot = top(1)[0];
  // This also keeps the memo within the limit on values.
  if (slot.memo != Slot::kNoMemo) refuse("the pickle memoizes one value twice");
  if (memo_.size() == Slot::kNoMemo) refuse("the pickle's memo has too many entries");
  slot.memo = static_cast<std::uint32_t>(memo_.size());
  memo_.push_back({next_key_ - 1, slot});
}

void PickleStack::fetch(std::uint64_t key) {
  auto memo = memo_.begin() + static_cast<std::ptrdiff_t>(std::min<std::uint64_t>(key, memo_.size()));
  if (memo == memo_.end() || memo->key != key) {
    memo = std::partition_point(memo_.begin(), memo, [&](const Memo& each) { return each.key < key; });
    if (memo == memo_.end() || memo->key != key)
      refuse("the pickle refers to memo entry {}, which it lacks", key);
  }
  // A few bytes of references can double these sums, so they must not wrap even if the limits are lifted.
  constexpr std::uint64_t kCeiling = std::uint64_t{1} << 62;
  check_limit(values_ += memo->slot.values, std::min(limits_.max_values, kCeiling), "max_values");
  check_limit(bytes_ += memo->slot.bytes, std::min(limits_.max_metadata_bytes, kCeiling),
              "max_metadata_bytes");
  memo->fetched = true;
  if (memo->slot.value.kind() >= Value::Kind::list) Access::container(memo->slot.value).aliased = true;
  slots_.emplace_back(memo->slot);
}

}  // namespace tensorcall::serde
