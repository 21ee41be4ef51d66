// Frames over a WebSocket's messages, which it treats as a stream of bytes. A frame is the size of its head,
// the number of its buffers and the size of each, in 8 bytes apiece, and then the head and the buffers.
#pragma once

#include <memory>

#include <tensorcall/transport.h>

#include "messages.h"

namespace websocket {

std::unique_ptr<tensorcall::Connection> make_connection(std::shared_ptr<Messages> messages);

}  // namespace websocket
