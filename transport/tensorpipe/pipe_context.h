// TensorPipe's context for one pipe. A context is cheap, since it has no thread, and a shared one would have
// to listen for good: on ports where a stranger's bytes can crash the process, and a port scan ends every
// pipe. Calls must not overlap, and must not come from TensorPipe's callbacks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/tensorpipe/back_end.h"

namespace tensorcall::transport::pipes {

class PipeContext {
 public:
  // With a host, the lanes listen there, each until it has its connection.
  PipeContext(BackEnd& back_end, int lanes, const std::string& host);

  tensorpipe::Context* operator->() noexcept { return &context_; }

 private:
  const std::shared_ptr<Loops> loops_;
  tensorpipe::Context context_;
};

// Any port of that host, as TensorPipe writes it.
std::string any_port_of(const std::string& host);

}  // namespace tensorcall::transport::pipes
