#include "core/values/target_matching.h"

#include <algorithm>
#include <string>
#include <unordered_map>

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <tensorcall/error.h>

#include "core/trace/text.h"

namespace tensorcall::core {
namespace {

bool has_items(const Value& value) noexcept {
  return (value.kind() == Value::Kind::list || value.kind() == Value::Kind::tuple) &&
         detail::ValueAccess::tag(value) == detail::Tag::none;
}

bool has_entries(const Value& value) noexcept {
  return value.kind() == Value::Kind::dict || value.kind() == Value::Kind::ordered_dict;
}

std::string outline_of(const Value& value) {
  if (has_items(value)) return fmt::format("a list or tuple of length {}", value.items().size());
  if (has_entries(value)) return fmt::format("a dict of length {}", value.entries().size());
  if (value.kind() != Value::Kind::tensor) return std::string(to_string(value.kind()));
  const detail::TensorBody& tensor = detail::ValueAccess::tensor(value);
  return fmt::format("{} of shape [{}]{}", to_string(tensor.dtype),
                     fmt::join(tensor.shape.begin(), tensor.shape.end(), ", "),
                     tensor.buffer.device().is_cpu() ? "" : " on a GPU");
}

std::string name_of_key(const Value& key) {
  if (key.kind() == Value::Kind::text) return fmt::format("'{}'", escaped_name(key.text()));
  if (key.kind() == Value::Kind::integer) return std::to_string(detail::ValueAccess::integer(key));
  return fmt::format("of type {}", to_string(key.kind()));
}

bool fits_target(const detail::TensorBody& target, const Value& result) noexcept {
  if (result.kind() != Value::Kind::tensor) return false;
  const detail::TensorBody& source = detail::ValueAccess::tensor(result);
  return source.dtype == target.dtype && std::ranges::equal(source.shape, target.shape) &&
         source.buffer.device().is_cpu();
}

// Finds a dict's entries by their keys. A state dict has thousands, which are all text.
class EntryIndex {
 public:
  explicit EntryIndex(std::span<const Value::Entry> entries) : entries_(entries) {
    for (std::size_t i = 0; i != entries.size(); ++i) {
      if (entries[i].first.kind() == Value::Kind::text) by_text_.emplace(entries[i].first.text(), i);
    }
  }

  // Returns the count of entries if none has the key.
  std::size_t find(const Value& key) const {
    if (key.kind() != Value::Kind::text)
      return std::ranges::find(entries_, key, &Value::Entry::first) - entries_.begin();
    const auto found = by_text_.find(key.text());
    return found != by_text_.end() ? found->second : entries_.size();
  }

 private:
  const std::span<const Value::Entry> entries_;
  std::unordered_map<std::string_view, std::size_t> by_text_;
};

class TargetMatcher {
 public:
  // `is_sole` says that the result reaches this part's container in just one way.
  Value match(const Value& target, const Value& result, bool is_sole) {
    if (target.is_none()) return result;
    if (has_items(target) && has_items(result) && target.items().size() == result.items().size())
      return match_items(target, result, is_sole && detail::ValueAccess::unique(result));
    if (has_entries(target) && has_entries(result) && target.entries().size() == result.entries().size())
      return match_entries(target, result, is_sole && detail::ValueAccess::unique(result));
    if (target.kind() != Value::Kind::tensor || !fits_target(detail::ValueAccess::tensor(target), result))
      throw SerializationError(fmt::format("expected {}, found {}", outline_of(target), outline_of(result)));
    if (detail::ValueAccess::tensor(target).numel != 0)
      matches.push_back({&target, &result, is_sole && detail::ValueAccess::unique(result) ? 1U : 0U});
    return target;
  }

  std::vector<TargetMatch> matches;

 private:
  Value match_items(const Value& target, const Value& result, bool is_sole) {
    std::vector<Value> items;
    for (std::size_t i = 0; i != result.items().size(); ++i)
      items.push_back(match(target.items()[i], result.items()[i], is_sole));
    return result.kind() == Value::Kind::list ? Value::list(std::move(items))
                                              : Value::tuple(std::move(items));
  }

  Value match_entries(const Value& target, const Value& result, bool is_sole) {
    const EntryIndex index(result.entries());
    std::vector<Value::Entry> entries(result.entries().size(), Value::Entry(Value(), Value()));
    std::vector<bool> is_matched(entries.size());
    for (const auto& [key, item] : target.entries()) {
      const std::size_t at = index.find(key);
      if (at == entries.size() || is_matched[at])
        throw SerializationError(fmt::format("the result lacks the key {}", name_of_key(key)));
      is_matched[at] = true;
      try {
        entries[at] = {key, match(item, result.entries()[at].second, is_sole)};
      } catch (const SerializationError& error) {
        throw SerializationError(fmt::format("at the key {}, {}", name_of_key(key), error.what()));
      }
    }
    if (result.kind() == Value::Kind::dict) return Value::dict(std::move(entries));
    return Value::ordered_dict(std::move(entries), {result.attributes().begin(), result.attributes().end()});
  }
};

// The stand-ins for a head's buffers all have one address, so their storage counts too.
bool is_same_copy(const TargetMatch& a, const TargetMatch& b) noexcept {
  const auto where = [](const TargetMatch& match) {
    const Buffer& from = match.source_body().buffer;
    return std::tuple(match.target_body().buffer.data(), from.data(), from.size(), from.storage());
  };
  return where(a) == where(b) && a.has_same_layout() && b.has_same_layout();
}

std::vector<TargetMatch> with_ties_and_overlaps(std::vector<TargetMatch> matches) {
  const auto start_of = [](const TargetMatch& match) { return match.target_body().buffer.data(); };
  std::ranges::sort(matches, {}, start_of);
  std::vector<TargetMatch> distinct;
  // Of the one that reaches furthest so far.
  std::size_t last = 0;
  const std::byte* end = nullptr;
  for (TargetMatch& match : matches) {
    if (!distinct.empty() && is_same_copy(distinct.back(), match)) {
      distinct.back().sole_uses += match.sole_uses;
      continue;
    }
    if (start_of(match) < end) match.overlaps = distinct[last].overlaps = true;
    if (const std::byte* own_end = start_of(match) + match.target_body().nbytes; own_end > end) {
      end = own_end;
      last = distinct.size();
    }
    distinct.push_back(match);
  }
  return distinct;
}

}  // namespace

bool TargetMatch::has_same_layout() const noexcept {
  const detail::TensorBody& to = target_body();
  const detail::TensorBody& from = source_body();
  for (std::size_t i = 0; i != to.shape.size(); ++i) {
    if (to.shape[i] != 1 && to.strides[i] != from.strides[i]) return false;
  }
  return (from.traits & detail::kConjugate) == 0;
}

const char* why_no_target(const detail::TensorBody& tensor) noexcept {
  const detail::Storage* storage = tensor.buffer.storage();
  if (!tensor.buffer.device().is_cpu()) return "is on a GPU";
  if (tensor.layout == detail::Layout::scattered) return "has gaps, repeats or negative strides";
  if ((tensor.traits & detail::kConjugate) != 0) return "is a conjugate view";
  return storage != nullptr && storage->is_read_only() ? "came by share, and is read-only" : nullptr;
}

MatchedTargets match_targets(const Value& targets, const Value& result) {
  TargetMatcher matcher;
  Value merged = matcher.match(targets, result, true);
  return {with_ties_and_overlaps(std::move(matcher.matches)), std::move(merged)};
}

}  // namespace tensorcall::core
