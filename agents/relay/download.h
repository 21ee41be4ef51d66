// Gets the buffers of one relayed request, from one source after another until it has them all. It leaves a
// source that fails, refuses or falls silent, and asks the next only for the rest. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "agents/relay/copy.h"
#include "agents/relay/manifest.h"
#include "agents/relay/silent_relays.h"

namespace tensorcall::agents::relay {

// Returns null for a rank that is unknown here.
using FindLink = std::function<std::shared_ptr<rpc::Link>(std::int64_t rank)>;

class Download : public std::enable_shared_from_this<Download> {
 public:
  Download(rpc::RelayedRequest request, Manifest manifest, std::shared_ptr<Copy> copy, FindLink find_link,
           std::shared_ptr<SilentRelays> silent);

  // Once the copy is open.
  void start() { follow_next(0, {}); }
  // Returns whether more chunks are wanted.
  bool on_chunk(std::size_t index, const Bytes& bytes);
  // Returns false once it has ended. One thread at a time.
  bool tick();

 private:
  bool is_silent(std::size_t attempt);
  void follow_next(std::size_t attempt, const std::string& reason);
  void on_source_end(std::size_t attempt, rpc::Call& call);
  void finish();
  void fail(const rpc::Failure& failure);

  const rpc::RelayedRequest request_;
  const Manifest manifest_;
  const std::shared_ptr<Copy> copy_;
  const FindLink find_link_;
  const std::shared_ptr<SilentRelays> silent_;
  std::atomic<bool> has_ended_{false};
  std::atomic<bool> has_news_{true};

  // For `tick`: the last ping of each source since a chunk has come, and for how many ticks the present
  // source's has been unanswered.
  std::vector<detail::Ref<rpc::Call>> pings_;
  int ticks_unanswered_ = 0;

  std::mutex mutex_;
  // How many sources have been tried. The last is the root.
  std::size_t attempts_ = 0;
  // The call to the present source, or null.
  detail::Ref<rpc::Call> following_;
};

}  // namespace tensorcall::agents::relay
