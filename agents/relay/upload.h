// The root's side of one relayed value. It keeps the value until each target has it, or its call has ended.
// Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "agents/relay/copy.h"

namespace tensorcall::agents::relay {

class Upload {
 public:
  // The targets' copies have the numbers that follow the root's.
  Upload(std::shared_ptr<Copy> copy, std::uint64_t root_number, std::size_t targets);

  // The call is null if it could not be made.
  void on_call(std::uint64_t number, detail::Ref<rpc::Call> call);
  void on_done(std::uint64_t number) { on_call(number, {}); }
  // Returns false once nobody needs the value.
  bool tick();
  // The frame's memory is not read after this. If there is no room for a copy, the calls fail.
  void end_borrow();

 private:
  const std::shared_ptr<Copy> copy_;
  std::mutex mutex_;
  // By number, for the targets that lack the value. One is null until it has been made.
  std::map<std::uint64_t, detail::Ref<rpc::Call>> calls_;
};

}  // namespace tensorcall::agents::relay
