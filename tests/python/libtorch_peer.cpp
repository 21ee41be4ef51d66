// The C++ member of test_libtorch.py's group.

#include <map>
#include <string>

#include <tensorcall/tensorcall.h>
#include <tensorcall/torch.h>

namespace tc = tensorcall;

int main() {
  tc::ProcessGroupAgent agent(tc::Options::from_env());
  agent.serve("echo", [](const at::Tensor& tensor) { return tensor; });
  agent.serve("views", [](const at::Tensor& matrix) {
    return std::map<std::string, at::Tensor>{{"transposed", matrix.t()},
                                             {"column", matrix.select(1, 1)},
                                             {"conjugate", matrix.conj()},
                                             {"none", {}}};
  });
  agent.serve("sparse", [](const at::Tensor& tensor) { return tensor.to_sparse(); });
  agent.serve("act", [](const at::Tensor& rows) { return rows.matmul(rows.t()).diagonal(); },
              {.batch = tc::Batch{4, std::chrono::hours(1)}});
  agent.serve("change_after_call", [&](const at::Tensor& tensor) {
    auto echoed = agent.call_async<at::Tensor>(0, "echo", tensor);
    tensor.zero_();
    return echoed;
  });
  agent.join();
  agent.shutdown();
}
