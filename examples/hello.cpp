#include <iostream>
#include <tensorcall/tensorcall.h>
namespace tc = tensorcall;

int main() {
  tc::ProcessGroupAgent agent(tc::Options::from_env());
  agent.serve("add", [](std::int64_t a, std::int64_t b) { return a + b; });
  agent.serve("echo", [](tc::Tensor t) { return t; });
  agent.join();
  if (agent.rank() == 0) {
    std::vector<float> data(1024, 1.0f);
    auto sum = agent.call<std::int64_t>(1, "add", 2, 3);  // a peer is a rank or a name
    tc::Future<tc::Tensor> reply = agent.call_async<tc::Tensor>(1, "echo", tc::Tensor::view(data.data(), {1024}));
    tc::Tensor back = reply.get();
    float last = back.data<float>()[back.numel() - 1];
    std::cout << sum << ' ' << last << '\n';
  }
  agent.shutdown();  // serves until every rank is here and no call is in flight
}
