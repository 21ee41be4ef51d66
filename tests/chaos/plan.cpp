#include "tests/chaos/plan.h"

namespace chaos {

using namespace std::chrono_literals;

Plan Plan::draw(std::mt19937_64& random, Style style, const std::vector<std::string>& peers) {
  const auto below = [&](std::uint64_t limit) { return random() % limit; };
  const auto one_in = [&](std::uint64_t count) { return below(count) == 0; };
  const auto size = [&] {
    return below(one_in(100) ? kMaxBody : one_in(25) ? 1 << 20 : one_in(6) ? 1 << 16 : 1 << 9);
  };
  Plan plan{.peer = peers[below(peers.size())],
            .style = style,
            .mode = static_cast<tc::Mode>(below(3)),
            // Handlers take their time, so that faults find calls under way.
            .label = {.bytes = size(),
                      .reply_bytes = size(),
                      .delay_ms = one_in(5) ? below(200) : 0,
                      .reply_mode = below(3)},
            .timeout = one_in(6) ? 100us * (1 + below(200)) : 1ms * (200 + below(2800)),
            .is_retried = style != Style::one_way && one_in(4),
            .cancel_after = 1us * (one_in(2) ? 0 : below(5000))};
  // Only the deadline of the call that is being served can end it in time.
  if (style == Style::nested && one_in(2)) plan.timeout = 1h;

  if (one_in(8)) {
    plan.function = "serial";
    plan.label.delay_ms %= 5;
  } else if (style != Style::one_way && one_in(8)) {
    plan.function = "nest";
  } else if (one_in(40)) {
    plan.function = "throw";
  } else if (one_in(style == Style::blocking ? 200 : 30)) {
    plan.function = "ignore";
  }
  return plan;
}

}  // namespace chaos
