#include "agents/relay/upload.h"

namespace tensorcall::agents::relay {

Upload::Upload(std::shared_ptr<Copy> copy, std::uint64_t root_number, std::size_t targets)
    : copy_(std::move(copy)) {
  for (std::size_t i = 1; i <= targets; ++i) calls_[root_number + i];
}

void Upload::on_call(std::uint64_t number, detail::Ref<rpc::Call> call) {
  std::unique_lock lock(mutex_);
  const auto found = calls_.find(number);
  if (found == calls_.end()) return;
  std::swap(found->second, call);
  if (!found->second) calls_.erase(found);
  const bool is_over = calls_.empty();
  lock.unlock();
  if (is_over) copy_->close("the call has ended");
}

// A call's one continuation is its user's, so its end can only be looked for.
bool Upload::tick() {
  std::vector<std::uint64_t> ended;
  std::unique_lock lock(mutex_);
  for (const auto& [number, call] : calls_) {
    if (call && call->ready()) ended.push_back(number);
  }
  const bool goes_on = ended.size() != calls_.size();
  lock.unlock();
  for (const std::uint64_t number : ended) on_done(number);
  return goes_on;
}

void Upload::end_borrow() try {
  tick() ? void(copy_->release()) : copy_->close("the call has ended");
} catch (const std::exception& error) {
  copy_->close(error.what());
}

}  // namespace tensorcall::agents::relay
