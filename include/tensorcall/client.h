// Calls the members of a running group from outside it. Every method may be called from any thread.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include <tensorcall/agent.h>

namespace tensorcall {

// A client has no rank, serves nothing, takes no part in collectives, and does not delay the group's
// shutdown.
class TENSORCALL_API Client : public Caller {
 public:
  // `address` is the group's "MASTER_ADDR:MASTER_PORT", or the path of its rendezvous file. Looks for the
  // group for up to `options.join_timeout`. Throws JoinError, or UsageError for a bad address or option.
  explicit Client(std::string_view address, Options options = Options::for_client());
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  // Delivers the one-way calls that `send` has accepted, and disconnects. Other calls in flight fail.
  ~Client();

  // The members that are present, in rank order.
  std::vector<Member> members() const;

 private:
  explicit Client(std::unique_ptr<detail::Group> group);

  std::unique_ptr<detail::Group> owned_;
};

}  // namespace tensorcall
