// A libibverbs.so.1 with one device that is unusable in the way that FAULTY_VERBS names.
#include <cerrno>
#include <cstdlib>
#include <string_view>

namespace {

char handle = 0;

void* unless_it_fails(std::string_view step) {
  const char* fault = std::getenv("FAULTY_VERBS");
  errno = step == "lock" ? ENOMEM : EACCES;
  return fault != nullptr && fault == step ? nullptr : &handle;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void** ibv_get_device_list(int* count) {
  static void* devices = &handle;
  *count = 1;
  return &devices;
}

const char* ibv_get_device_name(void* /*device*/) { return "faulty0"; }
void* ibv_open_device(void* /*device*/) { return unless_it_fails("open"); }
void* ibv_alloc_pd(void* /*context*/) { return &handle; }
void* ibv_reg_mr() { return unless_it_fails("lock"); }
// TensorPipe itself gets no further than this.
void* ibv_create_cq() { return nullptr; }

// The state comes first in the attributes: 4 is active, and 1 is down.
int ibv_query_port(void* /*context*/, unsigned char /*port*/, int* state) {
  *state = unless_it_fails("port") != nullptr ? 4 : 1;
  return 0;
}

int ibv_ack_async_event() { return 0; }
int ibv_close_device() { return 0; }
int ibv_create_qp() { return 0; }
int ibv_create_srq() { return 0; }
int ibv_dealloc_pd() { return 0; }
int ibv_dereg_mr() { return 0; }
int ibv_destroy_cq() { return 0; }
int ibv_destroy_qp() { return 0; }
int ibv_destroy_srq() { return 0; }
int ibv_event_type_str() { return 0; }
int ibv_free_device_list() { return 0; }
int ibv_get_async_event() { return 0; }
int ibv_modify_qp() { return 0; }
int ibv_query_gid() { return 0; }
int ibv_wc_status_str() { return 0; }
}
#pragma GCC visibility pop
