// A client's socket as one of Thrift's transports, with or without TLS. Reads and writes block.
#pragma once

#include <memory>

#include <thrift/transport/TTransport.h>

#include <tensorcall/gateway.h>

#include "core/os/system.h"

namespace apache::thrift::transport {
class SSLContext;
}  // namespace apache::thrift::transport

namespace tensorcall::gateway {

using Stream = std::unique_ptr<apache::thrift::transport::TTransport>;
using TlsContext = std::shared_ptr<apache::thrift::transport::SSLContext>;

// Null without a certificate. Throws UsageError.
TlsContext tls_context_for(const GatewayOptions& options);

// The socket must outlive the result. A write may raise SIGPIPE.
Stream stream_over(const core::Descriptor& socket, const TlsContext& tls);

}  // namespace tensorcall::gateway
