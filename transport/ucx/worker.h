// A UCX worker with its one endpoint. UCX cannot cancel a send, so each connection has a worker of its own,
// and destroys it to end all access to its memory. Calls must not overlap.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "transport/ucx/library.h"
#include "transport/ucx/packet.h"

namespace tensorcall::transport::ucx {

class Worker;

// A payload that is still in the sender's memory. It must be destroyed before its worker, and its destination
// after.
class Rendezvous {
 public:
  Rendezvous(Worker& worker, void* descriptor, std::size_t size) noexcept
      : worker_(worker), descriptor_(descriptor), size_(size) {}
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous();

  std::size_t size() const noexcept { return size_; }
  void start(std::byte* destination, ucs_memory_type_t type) noexcept;
  // UCS_INPROGRESS until it has started and ended.
  ucs_status_t status() const noexcept;

 private:
  Worker& worker_;
  void* descriptor_;
  const std::size_t size_;
  ucs_status_ptr_t request_ = nullptr;
};

struct Arrival {
  Packet packet;
  // In place of the payload.
  std::unique_ptr<Rendezvous> rendezvous;
};

class Worker {
 public:
  // It adds its descriptors to the `epoll` set. Throws Error.
  Worker(const std::string& local_host, int epoll);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  Buffer address() const;
  void connect(const Buffer& address);
  bool is_connected() const noexcept { return endpoint_ != nullptr; }
  bool has_cuda() const noexcept { return has_cuda_; }

  // Both ranges must stay until the peer has them or the worker is gone.
  void send(const PacketHeader& header, std::span<const std::byte> payload, bool by_rendezvous,
            ucs_memory_type_t type = UCS_MEMORY_TYPE_HOST) noexcept;
  // Returns whether anything happened. What arrives is appended to `arrivals`.
  bool progress() noexcept { return ucp_.ucp_worker_progress(worker_.get()) != 0; }
  // Returns false if it needs `progress` again instead.
  bool arm() noexcept;

  std::vector<Arrival>& arrivals() noexcept { return arrivals_; }
  // The first error, after which the worker is of no use.
  ucs_status_t status() const noexcept { return status_; }
  // Such as "rc_verbs/mlx5_0:1".
  std::vector<std::string> lanes() const;

 private:
  friend class Rendezvous;

  void fail(ucs_status_t status) noexcept;
  static ucs_status_t on_message(void* self, const void* header, std::size_t header_size, void* data,
                                 std::size_t size, const ucp_am_recv_param_t* about) noexcept;

  const Api& ucp_ = api();
  bool has_cuda_ = false;
  ucp_ep_h endpoint_ = nullptr;
  std::vector<Arrival> arrivals_;
  // UCX has not let go of these yet.
  std::size_t sends_ = 0;
  std::vector<void*> abandoned_receives_;
  ucs_status_t status_ = UCS_OK;
  // Last, since its end may call back.
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucp_.ucp_worker_destroy};
};

}  // namespace tensorcall::transport::ucx
