// Prints each tensor of the benchmarks' state dict as `NAME DTYPE BYTES EXTENT...`, so that the Python echo
// can send the same ones.
#include <string>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/convert.h>

#include "examples/mobilenet.h"

int main() {
  const tensorcall::Value state_dict = tensorcall::examples::mobilenet_state_dict();
  for (const auto& [name, value] : state_dict.entries()) {
    const auto tensor = value.as<tensorcall::Tensor>();
    fmt::print("{} {} {} {}\n", name.as<std::string>(), to_string(tensor.dtype()), tensor.nbytes(),
               fmt::join(tensor.shape(), " "));
  }
}
