// Makes one call on many peers, such that its large buffers leave this machine once. Thread-safe.
//
// Each target gets its own request, with a manifest in the place of the buffers. So the call's order,
// deadline, credit and references are those of any other. The target then follows the source that the
// manifest names, which sends it the buffers in chunks while it is still receiving them itself.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "agents/peers/roster.h"
#include "agents/relay/download.h"
#include "agents/relay/route.h"
#include "agents/relay/upload.h"

namespace tensorcall::agents {

class Relay {
 public:
  using Callees = std::vector<rpc::Engine::Callee>;
  using Calls = std::vector<detail::Ref<detail::Pending>>;
  // Names a member's machine. The name is empty if others cannot dial it.
  using Locate = std::function<std::string(const MemberInfo&)>;

  struct Started {
    // By target. Those that the route leaves out are null.
    Calls calls;
    std::shared_ptr<relay::Upload> upload;
  };

  // It serves functions, so the engine must stop before this is destroyed.
  Relay(rpc::Engine& engine, const Roster& roster, std::uint64_t incarnation, relay::FindLink find_link);

  // As `Engine::call` for each callee, through relays where that gains something.
  Calls call_all(Callees callees, std::string_view function, const rpc::Encoded& arguments,
                 const CallOptions& options);

  // The same in steps. The first is for `Route::plan`.
  std::vector<std::string> machines_of(const Callees& callees) const;
  // How many of the frame's bytes could be relayed.
  static std::uint64_t relayable_bytes(const Frame& frame) noexcept;
  // The frame's memory must stay as it is until `Upload::end_borrow`, or the end of the calls.
  Started start(const relay::Route& route, const Callees& callees, std::string_view function,
                const rpc::Encoded& arguments, const CallOptions& options);

  std::shared_ptr<rpc::Link> link_to(int rank) const { return find_link_(rank); }

  // For tests, before any call.
  void locate_with(Locate locate) { locate_ = std::move(locate); }
  // How many copies it remembers.
  std::size_t size();

 private:
  class Follow;
  using Lock = std::unique_lock<std::mutex>;

  void on_request(const rpc::RelayedRequest& request);
  bool on_chunk(relay::CopyId id, std::size_t index, const Bytes& bytes);
  void on_done(std::uint64_t root_number, std::uint64_t number);
  std::shared_ptr<relay::Copy> copy_of(relay::CopyId id);
  std::shared_ptr<relay::Copy> open_copy(const relay::Manifest& manifest, std::uint64_t head_bytes);
  void keep_ticking(Lock lock);
  void tick();

  rpc::Engine& engine_;
  const Roster& roster_;
  const std::uint64_t incarnation_;
  const relay::FindLink find_link_;
  const std::shared_ptr<relay::SilentRelays> silent_ = std::make_shared<relay::SilentRelays>();
  Locate locate_;

  std::mutex mutex_;
  std::map<relay::CopyId, std::shared_ptr<relay::Copy>> copies_;
  std::map<relay::CopyId, std::shared_ptr<relay::Download>> downloads_;
  // By the number of the root's copy.
  std::map<std::uint64_t, std::shared_ptr<relay::Upload>> uploads_;
  std::uint64_t next_number_ = 0;
  bool is_ticking_ = false;
};

}  // namespace tensorcall::agents
