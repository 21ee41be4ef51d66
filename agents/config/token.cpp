#include "agents/config/token.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>

#include <fmt/core.h>
#include <uv.h>

#include <tensorcall/error.h>

#include "agents/config/addresses.h"
#include "agents/config/validate_options.h"
#include "core/os/system.h"

namespace tensorcall::agents {
namespace {

namespace fs = std::filesystem;

// Ranks race to do this. Linking a finished file into place lets exactly one win, also on NFS.
void create(const fs::path& path) {
  const std::string action = "cannot create " + path.string();
  fs::create_directories(path.parent_path());
  const std::string draft = path.string() + "." + core::random_hex(8);
  const core::Descriptor file(
      core::check(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), action));
  const std::string line = core::random_hex(32) + "\n";
  const bool placed = ::write(file.get(), line.data(), line.size()) == std::ssize(line) &&
                      ::fsync(file.get()) == 0 &&
                      (::link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error = errno;
  ::unlink(draft.c_str());
  if (!placed) core::throw_system_error(action, error);
}

std::string read(const fs::path& path) {
  const std::string action = "cannot read " + path.string();
  const core::Descriptor file(core::check(::open(path.c_str(), O_RDONLY | O_CLOEXEC), action));
  struct stat status {};
  core::check(::fstat(file.get(), &status), action);
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw Error(fmt::format("other users have access to {}, which needs mode 600", path.string()));
  }
  std::array<char, 4096> text{};
  const auto size =
      static_cast<std::size_t>(core::check(::read(file.get(), text.data(), text.size()), action));
  const std::string_view token = trimmed({text.data(), size});
  if (token.empty() || size == text.size())
    throw Error(fmt::format("{} is empty or too long", path.string()));
  return std::string(token);
}

std::string user_token() {
  try {
    const fs::path path = token_path();
    if (!fs::exists(path)) create(path);
    return read(path);
  } catch (const std::exception& error) {
    throw JoinError(
        fmt::format("no token for the group: {}. Fix that, or set TENSORCALL_TOKEN", error.what()));
  }
}

}  // namespace

fs::path token_path() {
  if (const char* config = std::getenv("XDG_CONFIG_HOME"); config != nullptr && *config == '/') {
    return fs::path(config) / "tensorcall" / "token";
  }
  std::array<char, PATH_MAX> home{};
  std::size_t size = home.size();
  if (uv_os_homedir(home.data(), &size) != 0 || size == 0) throw Error("this user has no home directory");
  return fs::path(home.data()) / ".config" / "tensorcall" / "token";
}

Secret secret_of(const Options& options) {
  Secret secret{options.token.empty() ? user_token() : options.token};
  if (options.tls.value_or(true))
    secret.tls = {std::make_shared<transport::TlsKey>(secret.token), !options.tls.has_value()};
  return secret;
}

Secret secret_for_joining(const Options& options) {
  Secret secret = secret_of(options);
  if (secret.token.size() >= kShortestSecret || options.world_size == 1) return secret;
  const std::string& interface = options.network_interface;
  const bool meets_over_tcp = !meets_through_store(options) && options.rendezvous_transport == "tcp";
  if ((meets_over_tcp && !names_loopback(options.master_addr)) ||
      (!interface.empty() && !is_loopback(address_of_interface(interface))))
    throw JoinError(kShortToken);
  return secret;
}

}  // namespace tensorcall::agents
