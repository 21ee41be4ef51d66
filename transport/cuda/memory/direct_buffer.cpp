#include "transport/cuda/memory/direct_buffer.h"

#include "transport/cuda/memory/fence.h"

namespace tensorcall::transport::cuda {
namespace {

class DirectBytes final : public DeviceBytes {
 public:
  DirectBytes(Gpu& gpu, std::shared_ptr<const void> owner) noexcept : gpu_(gpu), owner_(std::move(owner)) {}

  void download(std::span<std::byte> to, const std::byte* from) const override {
    gpu_.download(to.data(), from, to.size());
    wait_for(gpu_.downloads());
  }
  void upload(std::byte* to, std::span<const std::byte> from) const override {
    gpu_.upload(to, from.data(), from.size());
    wait_for(gpu_.uploads());
  }

 private:
  void wait_for(Stream stream) const {
    Fence copied;
    copied.cover(gpu_, stream);
    copied.keep(owner_);
    copied.record();
    copied.wait();
  }

  Gpu& gpu_;
  const std::shared_ptr<const void> owner_;
};

}  // namespace

Buffer direct_buffer(Gpu& gpu, std::byte* data, std::size_t size, std::shared_ptr<const void> owner) {
  return {data, size, detail::make_ref<DirectBytes>(gpu, std::move(owner)), Device::cuda(gpu.index())};
}

bool prepare_carrier(const Wire& wire, Gpu& gpu) {
  DeviceCarrier* const carrier = wire.device_carrier();
  if (carrier == nullptr || !carrier->carries_device_memory()) return false;
  carrier->use_context([&gpu](const std::function<void()>& work) { gpu.beside_captures(work); });
  return true;
}

}  // namespace tensorcall::transport::cuda
