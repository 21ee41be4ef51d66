// The C++ member of test_cpp.py's group.

#include <map>
#include <numeric>
#include <stdexcept>
#include <string>

#include <tensorcall/tensorcall.h>

namespace tc = tensorcall;

int main() {
  tc::ProcessGroupAgent agent(tc::Options::from_env());
  agent.serve("echo", [](tc::Value value) { return value; });
  agent.serve("echo_tensor", [](tc::Tensor tensor) { return tensor; });
  agent.serve("add", [](std::int64_t a, std::int64_t b) { return a + b; });
  agent.serve("rank_of_shape", [](const tc::Shape& shape) { return shape.size(); });
  agent.serve("throw", [] { throw std::out_of_range("too far"); });
  agent.serve("first_complex", [](const tc::Tensor& tensor) { return *tensor.data<std::complex<float>>(); });
  agent.serve("sum", [](const tc::Tensor& tensor) {
    const tc::Tensor dense = tensor.clone();
    return std::accumulate(dense.data<float>(), dense.data<float>() + dense.numel(), 0.0F);
  });
  agent.serve("sparse_parts", [](const tc::Value& sparse) {
    return tc::Value::list({sparse.items().begin(), sparse.items().end()});
  });
  agent.serve("make", [] {
    return std::map<std::string, tc::Tensor>{{"ones", tc::Tensor::from(std::vector(2, 1.0F), {2})}};
  });

  agent.serve("relay", [&](const std::string& function, const tc::Value& value) {
    return agent.call(0, function, value);
  });
  agent.serve("call_scale", [&] {
    const float elements[] = {1, 2};
    return agent.call<tc::Tensor>(0, "scale", tc::Tensor::view(elements, {2}), 3.0).data<float>()[1];
  });
  agent.serve("catch", [&]() -> std::vector<std::string> {
    try {
      agent.call(0, "fail");
    } catch (const tc::RemoteError& error) {
      return {error.type_name(), error.text(), error.traceback()};
    }
    return {};
  });
  agent.join();
  agent.shutdown();
}
