#include "rpc/waits/call_statuses.h"

#include "core/trace/text.h"
#include "rpc/engine.h"

namespace tensorcall::rpc {

void CallStatuses::ask(std::uint64_t id, std::uint64_t hops, core::Time since) {
  const auto known = by_id_.find(id);
  if (known == by_id_.end() ? by_id_.size() == kMostAsked : known->second.asked_at >= since) return;
  by_id_[id].asked_at = core::Clock::now();
  link_.notify(serde::Kind::status_wanted, id, hops);
}

void CallStatuses::on_status(std::uint64_t id, std::string_view text) {
  const auto asked = by_id_.find(id);
  if (asked == by_id_.end()) return;
  asked->second.told_at = core::Clock::now();
  asked->second.text = core::escaped_name(text, kMostBytes);
  link_.engine().inquiries().on_nested_status();
}

std::string CallStatuses::of(std::uint64_t id) const {
  const auto asked = by_id_.find(id);
  return asked != by_id_.end() && core::Clock::now() < asked->second.told_at + kLife ? asked->second.text
                                                                                     : "";
}

void CallStatuses::forget_ended(IdTable<Call>& open) {
  std::erase_if(by_id_, [&](const auto& each) { return open.find(each.first) == nullptr; });
}

}  // namespace tensorcall::rpc
