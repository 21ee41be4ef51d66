#include "transport/cuda/ipc/handle_socket.h"

#include <sys/socket.h>

#include <atomic>
#include <map>
#include <mutex>

namespace tensorcall::transport::cuda {

struct Shelf {
  std::mutex mutex;
  Blocks blocks;
};

namespace {

// Comes with each descriptor.
struct Label {
  std::uint64_t number = 0;
  std::uint64_t size = 0;
};

// The inlets of this process by name. Finding a name here is surer than comparing process ids.
struct Directory {
  const core::Lineage lineage;
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Shelf>> shelves;
};

// A forked child starts its own, since its parent's names are another process's. None is destroyed.
Directory& directory() {
  static std::atomic<Directory*> current{nullptr};
  Directory* known = current.load();
  if (known != nullptr && !known->lineage.forked()) return *known;
  auto fresh = std::make_unique<Directory>();
  return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

}  // namespace

Inlet::Inlet() : listener_(bind_local()), shelf_(std::make_shared<Shelf>()) {
  core::check(::listen(listener_.socket.get(), SOMAXCONN), "cannot listen");
  const std::lock_guard lock(directory().mutex);
  directory().shelves.emplace(name(), shelf_);
}

Inlet::~Inlet() {
  const std::lock_guard lock(directory().mutex);
  directory().shelves.erase(name());
}

Blocks Inlet::collect() {
  while (listener_.socket) {
    socket_ = core::Descriptor::accept(listener_.socket);
    if (!socket_ && errno != EAGAIN) break;
    if (!socket_ || is_same_user(socket_)) listener_.socket = {};
  }
  const std::lock_guard lock(shelf_->mutex);
  Label label;
  core::Descriptor file;
  while (socket_) {
    const Received received = receive_packet(socket_, std::as_writable_bytes(std::span(&label, 1)), file);
    if (received == Received::nothing || received == Received::end) break;
    if (received == Received::packet)
      shelf_->blocks.emplace_back(label.number, import_block(std::move(file), label.size));
  }
  return std::exchange(shelf_->blocks, {});
}

Outlet::Outlet(const std::string& name) {
  if (const std::lock_guard lock(directory().mutex); directory().shelves.contains(name))
    shelf_ = directory().shelves.at(name);
  if (!shelf_) socket_ = connect_local(name);
}

void Outlet::pass(std::uint64_t number, const std::shared_ptr<Block>& block) {
  if (shelf_) {
    const std::lock_guard lock(shelf_->mutex);
    shelf_->blocks.emplace_back(number, block);
    return;
  }
  const Label label{number, block->size()};
  const core::Descriptor file = block->export_file();
  if (!send_packet(socket_, std::as_bytes(std::span(&label, 1)), file))
    core::throw_system_error("cannot pass GPU memory to the peer");
}

}  // namespace tensorcall::transport::cuda
