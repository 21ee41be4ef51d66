#include "counts.h"

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "../stand_in.h"

namespace stand_in {

extern "C" std::uint64_t stand_in_cuda_count(const char* what) {
  const std::initializer_list<std::pair<std::string_view, const Counts::Count&>> named = {
      {"contexts", counts.contexts},         {"device_syncs", counts.device_syncs},
      {"stream_syncs", counts.stream_syncs}, {"copied_bytes", counts.copied_bytes},
      {"host_bytes", counts.host_bytes},     {"pageable_bytes", counts.pageable_bytes},
      {"pinned_bytes", counts.pinned_bytes}, {"mapped_bytes", counts.mapped_bytes},
      {"copy_calls", counts.copy_calls},     {"exports", counts.exports},
      {"imports", counts.imports},           {"events", counts.events},
  };
  for (const auto& [name, count] : named) {
    if (name == what) return count;
  }
  std::fprintf(stderr, "stand-in CUDA: there is no count named '%s'\n", what);
  std::abort();
}

}  // namespace stand_in
