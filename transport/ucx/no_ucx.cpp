// For a build without UCX's headers.

#include <tensorcall/error.h>

#include "transport/ucx/ucx_transport.h"

namespace tensorcall::transport {

void load_ucx() { throw Error("tensorcall was built without UCX's headers (libucx-dev)"); }

std::shared_ptr<Transport> make_ucx_transport(std::shared_ptr<Transport> /*tcp*/,
                                              std::function<void(LogLevel, std::string)> /*log*/) {
  return nullptr;
}

}  // namespace tensorcall::transport
