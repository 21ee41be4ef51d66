// Preloaded under callgrind, so that a program's own clock finds its work as short as it is without that.
#include <dlfcn.h>

#include <cstdint>
#include <ctime>

// Within each window the clock is slow. It starts from the window's end, so no timer is ever set to the past.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int clock_gettime(clockid_t clock, timespec* time) noexcept {
  static const auto next = reinterpret_cast<decltype(&clock_gettime)>(::dlsym(RTLD_NEXT, "clock_gettime"));
  constexpr std::int64_t kSecond = 1'000'000'000;
  constexpr std::int64_t kWindow = std::int64_t{1} << 28;
  constexpr std::int64_t kSlower = 64;
  const int result = next(clock, time);
  if (clock != CLOCK_MONOTONIC) return result;
  const std::int64_t now = time->tv_sec * kSecond + time->tv_nsec;
  const std::int64_t slow = now - now % kWindow + kWindow + now % kWindow / kSlower;
  *time = {slow / kSecond, slow % kSecond};
  return result;
}
