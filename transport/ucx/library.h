// UCX, loaded at run time so that the site's own build is used. Thread-safe.
#pragma once

#include <ucp/api/ucp.h>

#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

namespace tensorcall::transport::ucx {

#define TENSORCALL_UCX_FUNCTIONS(each)                                                                    \
  each(ucp_am_data_release) each(ucp_am_recv_data_nbx) each(ucp_am_send_nbx) each(ucp_cleanup)            \
      each(ucp_config_modify) each(ucp_config_read) each(ucp_config_release) each(ucp_context_print_info) \
          each(ucp_ep_close_nbx) each(ucp_ep_create) each(ucp_ep_print_info) each(ucp_init_version)       \
              each(ucp_request_check_status) each(ucp_request_free) each(ucp_worker_arm)                  \
                  each(ucp_worker_create) each(ucp_worker_destroy) each(ucp_worker_get_address)           \
                      each(ucp_worker_progress) each(ucp_worker_release_address)                          \
                          each(ucp_worker_set_am_recv_handler) each(ucs_status_string)                    \
                              each(ucp_context_query) each(ucp_get_version)

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TENSORCALL_UCX_MEMBER(name) decltype(&::name) name = nullptr;
  TENSORCALL_UCX_FUNCTIONS(TENSORCALL_UCX_MEMBER)
#undef TENSORCALL_UCX_MEMBER
};

// Throws Error if UCX cannot be loaded, or was loaded before this process was forked.
const Api& api();

struct NewWorker {
  ucp_worker_h handle = nullptr;
  // Whether it takes GPU memory.
  bool has_cuda = false;
};

// A worker for a connection whose `local_host` is this. Throws Error.
NewWorker create_worker(const std::string& local_host, const ucp_worker_params_t& params);

// Throws an Error that reads "<action>: <status>" unless all is well.
void require_ok(ucs_status_t status, std::string_view action);

// What one of UCX's `print_info` functions writes.
std::string printed(const std::function<void(std::FILE*)>& print);

}  // namespace tensorcall::transport::ucx
