// Looks at the device that TensorPipe would take: the first, at its first port.

#include <fmt/core.h>
#include <tensorpipe/common/ibv.h>

#include <tensorcall/error.h>

#include "core/os/system.h"
#include "transport/tensorpipe/back_end.h"

namespace tensorcall::transport::pipes {
namespace {

using tensorpipe::IbvLib;

// A pipe has three connections, each with two rings.
constexpr std::size_t kLockedByPipe = 6 * (std::size_t{2} << 20);

template <class T>
T value_of(std::tuple<tensorpipe::Error, T> outcome, std::string_view failure) {
  if (std::get<0>(outcome)) throw Error(std::string(failure));
  return std::get<1>(std::move(outcome));
}

struct Verbs {
  Verbs() {
    if (devices.size() == 0) throw Error("this machine has no InfiniBand device");
  }

  const IbvLib library = value_of(IbvLib::create(), "libibverbs.so.1 is not installed");
  tensorpipe::IbvDeviceList devices =
      value_of(tensorpipe::IbvDeviceList::create(library), "the kernel has no InfiniBand support loaded");
};

void require_usable_device() {
  Verbs verbs;
  const IbvLib& library = verbs.library;
  const std::string name = library.get_device_name(&verbs.devices[0]);
  tensorpipe::IbvContext device(library.open_device(&verbs.devices[0]), {&library});
  if (!device) core::throw_system_error("cannot open " + name);

  IbvLib::port_attr port{};
  if (library.query_port(device.get(), 1, &port) != 0 || port.state != IbvLib::PORT_ACTIVE)
    throw Error(fmt::format("port 1 of {} is not active", name));

  const auto domain = tensorpipe::createIbvProtectionDomain(library, device);
  const core::Mapping memory = core::Mapping::anonymous(kLockedByPipe);
  const tensorpipe::IbvMemoryRegion region(
      library.reg_mr(domain.get(), memory.data(), memory.size(), IbvLib::ACCESS_LOCAL_WRITE), {&library});
  if (!region)
    core::throw_system_error(
        fmt::format("cannot lock {} MiB for {} (see ulimit -l)", kLockedByPipe >> 20, name));
}

}  // namespace

// If TensorPipe fails to set the device up, it unloads the library before its last call into it.
BackEnd::Kind infiniband() {
  const auto create = [] {
    const Verbs keeps_it_loaded;
    return tensorpipe::transport::ibv::create();
  };
  return {"ibv", create, 0, &require_usable_device};
}

std::string why_no_infiniband() {
  try {
    const Verbs verbs;
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace tensorcall::transport::pipes
