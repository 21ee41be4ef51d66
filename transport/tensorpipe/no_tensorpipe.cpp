// For a build without TensorPipe.

#include "transport/tensorpipe/tensorpipe_transport.h"

namespace tensorcall::transport {

std::shared_ptr<Transport> make_tensorpipe_transport(std::shared_ptr<Transport> /*tcp*/,
                                                     std::function<void(LogLevel, std::string)> /*log*/) {
  return nullptr;
}

}  // namespace tensorcall::transport
