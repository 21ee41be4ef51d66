// Tells callers what their calls are waiting for, when CallStatuses asks. If a handler waits for a nested
// call, the answer names that at once, and the question is passed on. Each answer that comes back leads to a
// longer one. So the caller hears of the chain as far as its members respond. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "rpc/waits/open_calls.h"

namespace tensorcall::rpc {

class Inquiries {
 public:
  explicit Inquiries(Engine& engine) noexcept : engine_(engine) {}

  // Both are called under a link's lock.
  void on_question(Link& link, std::uint64_t id, std::uint64_t hops);
  void on_nested_status();

 private:
  struct Question {
    std::weak_ptr<Link> link;
    std::uint64_t id;
    std::uint64_t hops;
    core::Time time;
    // What the last answer said of the nested call. Unset until the first.
    std::optional<std::string> told;
  };
  using Lock = std::unique_lock<std::mutex>;

  void schedule(Lock& lock);
  void answer_all();
  // Returns whether there may be more to tell.
  static bool answer(Question& question, const OpenCalls::Served& call, const OpenCalls& open);

  Engine& engine_;
  // No link's lock is taken under it.
  std::mutex mutex_;
  // By the key of their call.
  std::map<std::uint64_t, Question> questions_;
  bool has_news_ = false;
  bool is_scheduled_ = false;
  core::Time next_time_;
};

}  // namespace tensorcall::rpc
