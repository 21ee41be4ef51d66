#include "transport/ucx/library.h"

#include <dlfcn.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <optional>

#include <fmt/core.h>

#include <tensorcall/error.h>

#include "core/os/system.h"
#include "transport/ucx/rdma_ports.h"

namespace tensorcall::transport::ucx {
namespace {

constexpr unsigned kOldestMinor = 13;
// Before this, UCX works with one GPU for each process, whose context must be current on the calling thread.
constexpr unsigned kOldestMinorForCuda = 19;

struct Context {
  ucp_context_h handle = nullptr;
  bool has_tcp = false;
};

struct Loaded {
  // Tells a child that it must not even take the lock.
  const core::Lineage lineage;
  std::mutex mutex;
  std::optional<Api> api;
  // By their network devices. They last as long as the process.
  std::map<std::string, Context> contexts;
  // Another thread may still be reading any of these.
  std::list<std::vector<char*>> environments;
};

// Never destroyed: agents' threads may still run while the process exits.
Loaded& loaded() {
  static auto* const instance = new Loaded;
  if (instance->lineage.forked()) throw Error("UCX was loaded before this process was forked");
  return *instance;
}

// Since Linux 5.12 a fork copies pinned pages, so they need not be hidden from the child.
bool fork_copies_pinned_pages() {
  utsname system{};
  return ::uname(&system) == 0 && ::strverscmp(system.release, "5.12") >= 0;
}

// While UCX reads its settings and starts its thread. The lock must be held.
class SetUpScope {
 public:
  // Some settings come from the environment alone, so it gets the `defaults` that it lacks. The whole array
  // is swapped, since `setenv` may free one that another thread is reading.
  explicit SetUpScope(const std::vector<const char*>& defaults) {
    for (char** entry = theirs_; entry != nullptr && *entry != nullptr; ++entry) shown_.push_back(*entry);
    for (const char* setting : defaults) {
      if (std::getenv(std::string(setting, std::strchr(setting, '=')).c_str()) == nullptr)
        shown_.push_back(const_cast<char*>(setting));
    }
    shown_.push_back(nullptr);
    auto& all = loaded().environments;
    const auto same = std::ranges::find(all, shown_);
    environ = ours_ = (same != all.end() ? *same : all.emplace_back(shown_)).data();
    // The thread inherits the mask, and so never takes a signal of the program's.
    sigset_t every;
    ::sigfillset(&every);
    ::pthread_sigmask(SIG_BLOCK, &every, &mask_);
  }
  SetUpScope(const SetUpScope&) = delete;
  SetUpScope& operator=(const SetUpScope&) = delete;

  // A change that another thread has made to the environment meanwhile must not be undone.
  ~SetUpScope() {
    ::pthread_sigmask(SIG_SETMASK, &mask_, nullptr);
    if (environ == ours_ && std::equal(shown_.begin(), shown_.end(), ours_)) environ = theirs_;
  }

 private:
  char** const theirs_ = environ;
  char** ours_ = nullptr;
  std::vector<char*> shown_;
  sigset_t mask_{};
};

template <class Function>
void find_function(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(::dlsym(library, name));
  if (function == nullptr) throw Error(fmt::format("UCX's library has no {}", name));
}

Api load_library() {
  const char* const path = std::getenv("TENSORCALL_UCX_LIBRARY");
  // It would take SIGHUP and the signals of crashes, and rewrite the code of mmap under running threads.
  const SetUpScope scope({"UCX_DEBUG_SIGNO=0", "UCX_ERROR_SIGNALS=", "UCX_HANDLE_ERRORS=none",
                          "UCX_MEM_EVENTS=no", "UCX_VFS_ENABLE=no"});
  void* const library = ::dlopen(path != nullptr && *path != 0 ? path : "libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Error(fmt::format("UCX cannot be loaded: {}", ::dlerror()));

  decltype(&::ucp_get_version) get_version = nullptr;
  find_function(library, "ucp_get_version", get_version);
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  get_version(&major, &minor, &release);
  if (major != 1 || minor < kOldestMinor)
    throw Error(fmt::format("UCX is {}.{}, and must be 1.{} or later", major, minor, kOldestMinor));

  Api functions;
#define TENSORCALL_UCX_FIND(name) find_function(library, #name, functions.name);
  TENSORCALL_UCX_FUNCTIONS(TENSORCALL_UCX_FIND)
#undef TENSORCALL_UCX_FIND
  return functions;
}

std::string interface_with(const std::string& host) {
  // A connection names no address of the loopback interface.
  if (host.empty()) return "lo";
  ifaddrs* first = nullptr;
  core::check(::getifaddrs(&first), "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, &::freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (each->ifa_addr != nullptr &&
        ::getnameinfo(each->ifa_addr, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0,
                      NI_NUMERICHOST) == 0 &&
        host == text.data()) {
      return {each->ifa_name, std::strcspn(each->ifa_name, ":")};
    }
  }
  throw Error(fmt::format("no interface has the address {}: set UCX_NET_DEVICES", host));
}

// UCX's tcp listens on every device that it is given, so it gets no interface that the agent does not use.
std::string devices_for(const std::string& local_host) {
  if (const char* chosen = std::getenv("UCX_NET_DEVICES")) return chosen;
  std::string devices = interface_with(local_host);
  for (const std::string& port : rdma_ports()) devices += "," + port;
  return devices;
}

Context make_context(const Api& ucp, const std::string& devices, bool keeps_alive) {
  ucp_config_t* config = nullptr;
  require_ok(ucp.ucp_config_read(nullptr, nullptr, &config), "cannot read UCX's settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, ucp.ucp_config_release);
  const auto set = [&](const char* name, const char* value) {
    require_ok(ucp.ucp_config_modify(config, name, value), fmt::format("cannot set UCX's {}", name));
  };
  set("NET_DEVICES", devices.c_str());
  // With these the peer's process reads our memory itself, and nothing can stop it.
  set("SHM_DEVICES", "");
  set("SELF_DEVICES", "");
  if (!keeps_alive) set("KEEPALIVE_INTERVAL", "inf");

  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                            .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                            .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  require_ok(ucp.ucp_init_version(1, kOldestMinor, &params, config, &context),
             "UCX cannot start on " + devices);
  const std::string resources = printed([&](std::FILE* out) { ucp.ucp_context_print_info(context, out); });
  // The agent has heartbeats, so keepalive only decides how UCX connects. UCX 1.13 aborts if an endpoint ends
  // while it connects: over verbs if keepalive is on, and over tcp if it is off.
  if (keeps_alive && resources.find(" ud_") != std::string::npos) {
    ucp.ucp_cleanup(context);
    return make_context(ucp, devices, false);
  }
  return {context, resources.find(" tcp/") != std::string::npos};
}

bool takes_cuda_memory(const Api& ucp, ucp_context_h context) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp.ucp_get_version(&major, &minor, &release);
  ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  return minor >= kOldestMinorForCuda && ucp.ucp_context_query(context, &attributes) == UCS_OK &&
         (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
}

}  // namespace

const Api& api() {
  Loaded& state = loaded();
  const std::lock_guard lock(state.mutex);
  if (!state.api) state.api = load_library();
  return *state.api;
}

NewWorker create_worker(const std::string& local_host, const ucp_worker_params_t& params) {
  const Api& ucp = api();
  const std::lock_guard lock(loaded().mutex);
  const std::string devices = devices_for(local_host);
  Context& context = loaded().contexts[devices];
  if (context.handle == nullptr) {
    const SetUpScope scope({fork_copies_pinned_pages() ? "UCX_IB_FORK_INIT=no" : "UCX_IB_FORK_INIT=try"});
    context = make_context(ucp, devices, true);
  }
  // Its tcp would block in `connect`, and move a rendezvous in small segments.
  std::vector<const char*> defaults = {"UCX_TCP_CONN_NB=yes", "UCX_TCP_TX_SEG_SIZE=256K",
                                       "UCX_TCP_RX_SEG_SIZE=256K"};
  // UCX warns of a setting for a transport that it does not have.
  if (!context.has_tcp) defaults.clear();
  const SetUpScope scope(defaults);
  ucp_worker_h worker = nullptr;
  require_ok(ucp.ucp_worker_create(context.handle, &params, &worker), "cannot make a worker");
  return {worker, takes_cuda_memory(ucp, context.handle)};
}

// It takes no lock, since a status comes only from a library that is loaded.
void require_ok(ucs_status_t status, std::string_view action) {
  const std::optional<Api>& ucp = loaded().api;
  if (status != UCS_OK) throw Error(fmt::format("{}: {}", action, ucp ? ucp->ucs_status_string(status) : ""));
}

std::string printed(const std::function<void(std::FILE*)>& print) {
  char* text = nullptr;
  std::size_t size = 0;
  std::FILE* const stream = ::open_memstream(&text, &size);
  if (stream == nullptr) throw std::bad_alloc();
  print(stream);
  std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owner(text, &std::free);
  return {text, size};
}

}  // namespace tensorcall::transport::ucx
