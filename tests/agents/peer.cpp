// A rank in a process of its own. It takes its options from the environment, and serves until shutdown or, in
// an elastic group, until it is told to leave.

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <semaphore>
#include <string>
#include <vector>

#include <tensorcall/tensorcall.h>

namespace tc = tensorcall;

int main() {
  // A test that crashes must not leave a stopped process behind.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::vector<tc::Value> notes;
  std::vector<tc::Responder<>> unanswered;
  std::binary_semaphore may_leave(0);
  tc::Options options = tc::Options::from_env();
  if (const char* name = std::getenv("NAME")) options.name = name;
  tc::ProcessGroupAgent agent(options);

  agent.serve("echo", [](tc::Value value) { return value; });
  agent.serve("ignore", [&](tc::Responder<> responder) { unanswered.push_back(std::move(responder)); },
              {.serial = true});
  // Keeps its argument unless that is None, and then returns all that it kept.
  agent.serve("note",
              [&](const tc::Value& value) {
                if (value.is_none()) return tc::Value::list(notes);
                notes.push_back(value);
                return tc::Value();
              },
              {.serial = true});
  agent.serve("pick", [](const tc::Tensor& tensor, const std::vector<std::int64_t>& indices) {
    std::vector<float> picked;
    picked.reserve(indices.size());
    for (const std::int64_t index : indices) picked.push_back(tensor.data<float>()[index]);
    return picked;
  });
  agent.serve("increment", [](tc::Tensor tensor) {
    ++tensor.data<float>()[0];
    return tc::give(std::move(tensor));
  });
  agent.serve("pass on", [&](tc::Tensor tensor, int rank) {
    return tc::give(agent.call<tc::Tensor>(rank, "increment", tc::give(std::move(tensor))));
  });
  agent.serve("share on",
              [&](const tc::Tensor& tensor, int rank) { agent.call(rank, "note", tc::share(tensor)); });
  agent.serve("share", [](const tc::Tensor& tensor) { return tc::share(tensor); });
  agent.serve("give", [](tc::Tensor tensor) { return tc::give(std::move(tensor)); });
  agent.serve("share new", [&](const tc::Tensor& source) {
    const tc::Tensor tensor = agent.allocate(source.shape(), source.dtype());
    std::copy_n(source.buffer().data(), source.nbytes(), tensor.buffer().data());
    return tc::share(tensor);
  });
  agent.serve("wire bytes", [&](int rank) {
    const tc::PeerStats stats = agent.stats(rank);
    return stats.sent.wire_bytes + stats.received.wire_bytes;
  });
  agent.serve("pid", [] { return ::getpid(); });
  agent.serve("forward", [&](const std::string& name, const std::string& function) {
    return agent.call(name, function);
  });
  agent.serve("members", [&] {
    std::vector<std::string> names;
    for (const tc::Member& member : agent.members()) names.push_back(member.name);
    return names;
  });
  agent.serve("leave", [&] { may_leave.release(); });

  agent.join();
  if (options.elastic) may_leave.acquire();
  agent.shutdown();
}
