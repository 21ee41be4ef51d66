#include "tests/resources/support.h"

#include <filesystem>
#include <fstream>

namespace tensorcall::test {

Usage Usage::of(const Process& process) {
  const std::filesystem::path folder = "/proc/" + std::to_string(process.id());
  std::map<std::string, Int> status;
  std::ifstream file(folder / "status");
  for (std::string name, rest; file >> name && std::getline(file, rest);)
    status[name] = std::atoll(rest.c_str());
  return {.memory = (status.at("RssAnon:") + status.at("RssShmem:")) << 10,
          .peak_memory = status.at("VmHWM:") << 10,
          .threads = status.at("Threads:"),
          .descriptors = std::ranges::distance(std::filesystem::directory_iterator(folder / "fd"))};
}

testing::AssertionResult is_within(const Usage& slack, const Usage& before, const Usage& after) {
  const auto holds = [&](Int Usage::*figure) { return after.*figure <= before.*figure + slack.*figure; };
  return testing::AssertionResult((kSanitized || holds(&Usage::memory)) && holds(&Usage::threads) &&
                                  holds(&Usage::descriptors))
         << "memory went from " << before.memory << " to " << after.memory << " bytes, threads from "
         << before.threads << " to " << after.threads << ", and descriptors from " << before.descriptors
         << " to " << after.descriptors;
}

}  // namespace tensorcall::test
