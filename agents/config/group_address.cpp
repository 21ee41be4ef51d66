// The address of a running group, as users write it.

#include <charconv>

#include <fmt/core.h>

#include <tensorcall/detail/inspection.h>

#include "agents/config/validate_options.h"
#include "core/trace/text.h"

namespace tensorcall::detail {
namespace {

bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace

void read_address(std::string_view address, Options& options) {
  address = agents::trimmed(address);
  if (address.starts_with("tcp://")) address = address.substr(6, address.find('/', 6) - 6);
  if (address.starts_with("file://")) address.remove_prefix(7);
  const bool is_file = address.find('/') != std::string_view::npos;
  options.rendezvous_file = is_file ? address : "";
  if (is_file) return;

  std::string_view host = is_number(address) ? "" : address;
  std::string_view port = is_number(address) ? address : "";
  const std::size_t colon = address.rfind(':');
  if (colon != std::string_view::npos && (address.find(':') == colon || address[colon - 1] == ']')) {
    host = address.substr(0, colon);
    port = address.substr(colon + 1);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!host.empty()) options.master_addr = host;
  if (port.empty()) return;
  if (!is_number(port) || std::from_chars(port.begin(), port.end(), options.master_port).ec != std::errc())
    throw UsageError(fmt::format("the address is '{}', but must be HOST, HOST:PORT or the path of a file",
                                 core::escaped_name(address)));
}

}  // namespace tensorcall::detail
