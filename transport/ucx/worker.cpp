#include "transport/ucx/worker.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <sstream>

namespace tensorcall::transport::ucx {
namespace {

constexpr unsigned kMessageId = 0;
// A forced close needs nothing from the peer, and ends after a few rounds of progress.
constexpr std::chrono::seconds kCloseTimeout{1};

// Naming the type spares UCX a look-up that can mistake it.
ucp_request_param_t in_memory(ucs_memory_type_t type, std::uint32_t flags) noexcept {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_FLAGS;
  params.memory_type = type;
  params.flags = flags;
  return params;
}

}  // namespace

Rendezvous::~Rendezvous() {
  if (descriptor_ != nullptr) worker_.ucp_.ucp_am_data_release(worker_.worker_.get(), descriptor_);
  if (!UCS_PTR_IS_PTR(request_)) return;
  status() == UCS_INPROGRESS ? worker_.abandoned_receives_.push_back(request_)
                             : worker_.ucp_.ucp_request_free(request_);
}

void Rendezvous::start(std::byte* destination, ucs_memory_type_t type) noexcept {
  const ucp_request_param_t params = in_memory(type, 0);
  request_ = worker_.ucp_.ucp_am_recv_data_nbx(worker_.worker_.get(), std::exchange(descriptor_, nullptr),
                                               destination, size_, &params);
}

ucs_status_t Rendezvous::status() const noexcept {
  if (descriptor_ != nullptr) return UCS_INPROGRESS;
  return UCS_PTR_IS_PTR(request_) ? worker_.ucp_.ucp_request_check_status(request_)
                                  : UCS_PTR_RAW_STATUS(request_);
}

Worker::Worker(const std::string& local_host, int epoll) {
  const ucp_worker_params_t params{
      .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_EVENT_FD,
      .thread_mode = UCS_THREAD_MODE_SERIALIZED,
      .event_fd = epoll};
  const NewWorker made = create_worker(local_host, params);
  worker_.reset(made.handle);
  has_cuda_ = made.has_cuda;
  const ucp_am_handler_param_t handler{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = kMessageId,
      .flags = UCP_AM_FLAG_WHOLE_MSG,
      .cb = &on_message,
      .arg = this};
  require_ok(ucp_.ucp_worker_set_am_recv_handler(worker_.get(), &handler), "cannot receive active messages");
}

Worker::~Worker() {
  fail(UCS_ERR_CANCELED);
  arrivals_.clear();
  if (endpoint_ == nullptr) return;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  std::vector<void*> requests = std::move(abandoned_receives_);
  if (void* closing = ucp_.ucp_ep_close_nbx(endpoint_, &params); UCS_PTR_IS_PTR(closing))
    requests.push_back(closing);
  const auto is_pending = [&](void* request) {
    return ucp_.ucp_request_check_status(request) == UCS_INPROGRESS;
  };
  const auto deadline = std::chrono::steady_clock::now() + kCloseTimeout;
  while ((progress() || sends_ != 0 || std::ranges::any_of(requests, is_pending)) &&
         std::chrono::steady_clock::now() < deadline) {
  }
  for (void* request : requests) ucp_.ucp_request_free(request);
}

Buffer Worker::address() const {
  ucp_address_t* address = nullptr;
  std::size_t size = 0;
  require_ok(ucp_.ucp_worker_get_address(worker_.get(), &address, &size), "the worker has no address");
  const auto release = [this](ucp_address_t* done) { ucp_.ucp_worker_release_address(worker_.get(), done); };
  const std::unique_ptr<ucp_address_t, decltype(release)> owner(address, release);
  return Buffer::copy_of({reinterpret_cast<const std::byte*>(address), size});
}

void Worker::connect(const Buffer& address) {
  const ucp_ep_params_t params{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {
          [](void* self, ucp_ep_h, ucs_status_t error) { static_cast<Worker*>(self)->fail(error); }, this}};
  ucp_ep_h endpoint = nullptr;
  require_ok(ucp_.ucp_ep_create(worker_.get(), &params, &endpoint), "cannot connect");
  endpoint_ = endpoint;
}

// A send that is complete may still be lost, so only the peer's word counts.
void Worker::send(const PacketHeader& header, std::span<const std::byte> payload, bool by_rendezvous,
                  ucs_memory_type_t type) noexcept {
  if (status_ != UCS_OK) return;
  ucp_request_param_t params =
      in_memory(type, by_rendezvous ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER);
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  params.user_data = this;
  params.cb.send = [](void* done, ucs_status_t status, void* self) {
    Worker& worker = *static_cast<Worker*>(self);
    worker.fail(status);
    --worker.sends_;
    worker.ucp_.ucp_request_free(done);
  };
  ucs_status_ptr_t request = ucp_.ucp_am_send_nbx(endpoint_, kMessageId, &header, sizeof header,
                                                  payload.data(), payload.size(), &params);
  if (UCS_PTR_IS_PTR(request)) {
    ++sends_;
  } else {
    fail(UCS_PTR_RAW_STATUS(request));
  }
}

// Over verbs, a completion that comes just before the arming raises no event, so it looks once more.
bool Worker::arm() noexcept {
  if (progress()) return false;
  const ucs_status_t status = ucp_.ucp_worker_arm(worker_.get());
  if (status != UCS_ERR_BUSY) fail(status);
  return status == UCS_OK && !progress();
}

void Worker::fail(ucs_status_t status) noexcept {
  if (status_ == UCS_OK) status_ = status;
}

// UCX 1.13 has no query for this. It prints lines like "#  lane[0]:  1:tcp/lo.0 md[1] -> ...".
std::vector<std::string> Worker::lanes() const {
  std::istringstream words(printed([&](std::FILE* out) { ucp_.ucp_ep_print_info(endpoint_, out); }));
  std::vector<std::string> lanes;
  for (std::string word; words >> word;) {
    if (!word.starts_with("lane[") || !(words >> word) || word.find('/') == std::string::npos) continue;
    word.erase(0, word.find(':') + 1);
    word.resize(std::min(word.size(), word.rfind('.')));
    if (std::ranges::count(lanes, word) == 0) lanes.push_back(word);
  }
  return lanes;
}

ucs_status_t Worker::on_message(void* self, const void* header, std::size_t header_size, void* data,
                                std::size_t size, const ucp_am_recv_param_t* about) noexcept {
  Worker& worker = *static_cast<Worker*>(self);
  if (header_size != sizeof(PacketHeader)) worker.fail(UCS_ERR_INVALID_PARAM);
  if (worker.status_ != UCS_OK) return UCS_OK;
  try {
    const bool is_rendezvous = (about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    Packet packet;
    std::memcpy(&packet.header, header, header_size);
    if (!is_rendezvous) packet.payload = Buffer::copy_of({static_cast<const std::byte*>(data), size});
    Arrival& arrival = worker.arrivals_.emplace_back(Arrival{std::move(packet)});
    if (!is_rendezvous) return UCS_OK;
    arrival.rendezvous = std::make_unique<Rendezvous>(worker, data, size);
    return UCS_INPROGRESS;
  } catch (const std::exception&) {
    // Nothing of a failed worker's is taken in, and the peer sends it all again.
    worker.fail(UCS_ERR_NO_MEMORY);
    return UCS_OK;
  }
}

}  // namespace tensorcall::transport::ucx
