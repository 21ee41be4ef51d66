// The transport "ucx". This header needs none of UCX's.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include <tensorcall/options.h>
#include <tensorcall/transport.h>

namespace tensorcall::transport {

inline constexpr std::string_view kUcx = "ucx";

// Throws Error if it cannot. A connection that is never trusted does not need this.
void load_ucx();

// Null in a build without UCX. Its endpoints are those of `tcp`, and `log` may be called under a link's lock.
std::shared_ptr<Transport> make_ucx_transport(std::shared_ptr<Transport> tcp,
                                              std::function<void(LogLevel, std::string)> log);

}  // namespace tensorcall::transport
