// The transport "tensorpipe". This header needs none of TensorPipe's.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include <tensorcall/options.h>
#include <tensorcall/transport.h>

namespace tensorcall::transport {

inline constexpr std::string_view kTensorPipe = "tensorpipe";

namespace pipes {
struct Means;
}  // namespace pipes

// Null in a build without TensorPipe. Its endpoints are those of `tcp`, and `log` may be called under a
// link's lock.
std::shared_ptr<Transport> make_tensorpipe_transport(std::shared_ptr<Transport> tcp,
                                                     std::function<void(LogLevel, std::string)> log);
// With back ends of the caller's choice.
std::shared_ptr<Transport> make_tensorpipe_transport(std::shared_ptr<Transport> tcp,
                                                     std::shared_ptr<const pipes::Means> means);

}  // namespace tensorcall::transport
