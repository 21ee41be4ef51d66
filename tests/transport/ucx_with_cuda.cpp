// The system's UCX, made to take the memory of the stand-in driver's first GPU, which it copies through the
// host. The host faults on that memory, so a buffer whose type is named wrongly ends the process. So does a
// thread that has no context.
#include "tests/transport/ucx_with_cuda.h"

#include <cuda.h>
#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

UcxWithCuda ucx_with_cuda;

namespace {

// These expand `function` before they quote it, since cuda.h renames some to their current versions.
#define QUOTE_NAME(name) #name
#define FIND_IN(library, function) \
  reinterpret_cast<decltype(&(function))>(::dlsym(::dlopen(library, RTLD_NOW), QUOTE_NAME(function)))
#define REAL(function) FIND_IN("libucp.so.0", function)
#define CALL_DRIVER(function, ...) abort_on_error(FIND_IN("libcuda.so.1", function)(__VA_ARGS__))

void abort_on_error(CUresult result) {
  if (result != CUDA_SUCCESS) std::abort();
}

struct Transfer {
  std::vector<char> bytes;
  // Of a receive, until the bytes have been copied there.
  void* destination = nullptr;
};

std::mutex transfers_mutex;
// By request.
std::map<void*, Transfer> transfers;

void copy_with_driver(void* to, const void* from, std::size_t size) {
  CUstream stream = nullptr;
  CALL_DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  CALL_DRIVER(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), size,
              stream);
  CALL_DRIVER(cuStreamSynchronize, stream);
  CALL_DRIVER(cuStreamDestroy, stream);
}

void land(Transfer& transfer) {
  if (transfer.destination == nullptr) return;
  copy_with_driver(transfer.destination, transfer.bytes.data(), transfer.bytes.size());
  ucx_with_cuda.received += std::ssize(transfer.bytes);
  transfer.destination = nullptr;
}

bool is_on_gpu(const ucp_request_param_t& params) {
  return (params.op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) != 0 &&
         params.memory_type == UCS_MEMORY_TYPE_CUDA;
}

ucp_request_param_t on_host(ucp_request_param_t params) {
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  return params;
}

ucs_status_ptr_t keep_transfer(ucs_status_ptr_t request, Transfer transfer) {
  if (request == nullptr) land(transfer);
  const std::lock_guard lock(transfers_mutex);
  if (UCS_PTR_IS_PTR(request)) transfers[request] = std::move(transfer);
  return request;
}

}  // namespace

extern "C" {

void ucp_get_version(unsigned* major_version, unsigned* minor_version, unsigned* release_number) {
  REAL(ucp_get_version)(major_version, minor_version, release_number);
  if (ucx_with_cuda.minor_version != 0) *minor_version = ucx_with_cuda.minor_version;
}

ucs_status_t ucp_context_query(ucp_context_h context_p, ucp_context_attr_t* attr) {
  const ucs_status_t status = REAL(ucp_context_query)(context_p, attr);
  attr->memory_types = UCS_BIT(UCS_MEMORY_TYPE_HOST);
  if (ucx_with_cuda.workers_with_cuda-- > 0) attr->memory_types |= UCS_BIT(UCS_MEMORY_TYPE_CUDA);
  return status;
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void* header, size_t header_length,
                                 const void* buffer, size_t count, const ucp_request_param_t* param) {
  if (!is_on_gpu(*param)) return REAL(ucp_am_send_nbx)(ep, id, header, header_length, buffer, count, param);
  if (ucx_with_cuda.fails_to_send) return UCS_STATUS_PTR(UCS_ERR_IO_ERROR);
  Transfer transfer{std::vector<char>(count)};
  copy_with_driver(transfer.bytes.data(), buffer, count);
  ucx_with_cuda.sent += std::ssize(transfer.bytes);
  const ucp_request_param_t params = on_host(*param);
  auto* request = REAL(ucp_am_send_nbx)(ep, id, header, header_length, transfer.bytes.data(), count, &params);
  return keep_transfer(request, std::move(transfer));
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void* data_desc, void* buffer, size_t count,
                                      const ucp_request_param_t* param) {
  if (!is_on_gpu(*param)) return REAL(ucp_am_recv_data_nbx)(worker, data_desc, buffer, count, param);
  if (ucx_with_cuda.fails_to_receive) {
    ucp_am_data_release(worker, data_desc);
    return UCS_STATUS_PTR(UCS_ERR_IO_ERROR);
  }
  Transfer transfer{std::vector<char>(count), buffer};
  const ucp_request_param_t params = on_host(*param);
  auto* request = REAL(ucp_am_recv_data_nbx)(worker, data_desc, transfer.bytes.data(), count, &params);
  return keep_transfer(request, std::move(transfer));
}

ucs_status_t ucp_request_check_status(void* request) {
  const ucs_status_t status = REAL(ucp_request_check_status)(request);
  const std::lock_guard lock(transfers_mutex);
  const auto found = transfers.find(request);
  if (status != UCS_OK || found == transfers.end()) return status;
  if (ucx_with_cuda.stalls && found->second.destination != nullptr) return UCS_INPROGRESS;
  land(found->second);
  return status;
}

void ucp_request_free(void* request) {
  std::unique_lock lock(transfers_mutex);
  const auto transfer = transfers.extract(request);
  lock.unlock();
  REAL(ucp_request_free)(request);
}
}
