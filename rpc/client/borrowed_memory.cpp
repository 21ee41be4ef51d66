#include "rpc/client/borrowed_memory.h"

#include <algorithm>

#include "rpc/engine.h"

namespace tensorcall::rpc {
namespace {

// The caller of a one-way send cannot tell when it has left, so even memory that it has promised to leave
// alone must not be read after the send returns. What is on a GPU has been staged, unless the caller waits.
bool is_borrowed(const Buffer& buffer, const Call& call) noexcept {
  if (!buffer.device().is_cpu()) return call.is_blocking;
  if (buffer.is_view() || (call.is_blocking && may_change(buffer))) return true;
  return call.is_one_way() && buffer.size() != 0 && !buffer.storage()->offered() && !buffer.is_shared();
}

}  // namespace

bool borrows_memory(const Call& call) noexcept {
  return !call.frame.parts.empty() &&
         std::any_of(call.frame.parts.begin(), call.frame.parts.end(),
                     [&](const Frame::Part& part) { return is_borrowed(part.buffer, call); });
}

// A message may have gigabytes, so it is not copied under the lock.
void end_borrow(Call& call) noexcept {
  Link& link = *call.link;
  bool borrows = false;
  Frame::Parts parts;
  link.locked([&] {
    borrows = !call.ready() && std::exchange(call.borrows, false);
    if (!borrows || call.held) return;
    link.engine().stage(call.frame, core::Staging::at_once);
    parts = call.frame.parts;
  });
  if (!borrows) return;
  std::string shortage;
  try {
    for (Frame::Part& part : parts) {
      if (!core::is_on_device(part) && is_borrowed(part.buffer, call))
        part.buffer = Buffer::copy_of(part.buffer.bytes());
    }
  } catch (const std::exception& error) {
    shortage = error.what();
  }
  std::uint64_t ticket = 0;
  link.locked([&] {
    if (!shortage.empty()) return link.shut(shortage);
    if (call.ready()) return;
    if (call.id == 0) std::swap(call.frame.parts, parts);
    if (call.held) ticket = call.id;
  });
  if (ticket != 0) link.detach(ticket);
}

// The caller still holds the arguments, so this runs no deleter.
void capture_unsent(Call& call) {
  Link& link = *call.link;
  if (!call.may_change || call.ready()) return;
  if (call.held) return (*link.connection())->detach(call.id);
  if (call.id == 0) link.engine().capturer().capture_for(link.send_allocator(), call.frame, {});
}

}  // namespace tensorcall::rpc
