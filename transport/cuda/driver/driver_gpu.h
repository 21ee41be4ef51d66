// A Gpu on the real driver.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "transport/cuda/driver/api.h"
#include "transport/cuda/driver/copy_kernel.h"
#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

class DriverGpu final : public Gpu {
 public:
  // Makes the GPU's context current, and leaves the thread as it was. Meanwhile the thread's calls cannot
  // spoil a graph that another stream is capturing.
  class Current {
   public:
    explicit Current(Gpu& gpu);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

    const Api* operator->() const noexcept { return &api_; }

   private:
    const Api& api_ = api();
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  explicit DriverGpu(int index);

  int index() const noexcept override { return index_; }
  const Uuid& uuid() const noexcept override { return uuid_; }
  std::size_t total_bytes() const noexcept override { return total_bytes_; }
  bool has_context() const override;
  bool can_access(const Gpu& other) const override;

  std::size_t free_bytes() override;
  std::shared_ptr<Block> allocate(std::size_t size) override;
  std::byte* allocate_pinned(std::size_t size) override;
  void free_pinned(std::byte* memory) noexcept override;

  Stream downloads() override { return own_stream(downloads_); }
  Stream uploads() override { return own_stream(uploads_); }
  bool is_capturing(Stream stream) override;
  void beside_captures(const std::function<void()>& work) override;

  void copy(std::byte* to, const std::byte* from, std::size_t size, Stream stream) override;
  void copy_rows(Rows to, Rows from, std::size_t width, std::size_t count, Stream stream) override;
  void copy_all(std::span<const core::DeviceCopy> copies, Stream stream) override;
  void prepare_for_copies(std::size_t count) override { uses_kernel_for(count); }
  void download(std::byte* to, const std::byte* from, std::size_t size) override;
  void upload(std::byte* to, const std::byte* from, std::size_t size) override;

  Event record(Stream stream) override;
  bool has_passed(Event event) override;
  void make_wait(Stream stream, Event event) override;
  void recycle(Event event) noexcept override;

  void wait_for(Event event) override;
  bool wait_until_idle() override;

 private:
  bool supports(CUdevice_attribute feature) const;
  bool uses_kernel_for(std::size_t copies);
  CUcontext context();
  CUstream own_stream(CUstream& stream);

  const int index_;
  CUdevice device_ = 0;
  Uuid uuid_{};
  std::size_t total_bytes_ = 0;
  // Relaxed: the driver orders what the handle stands for.
  std::atomic<CUcontext> context_{nullptr};
  CopyKernel kernel_;

  std::mutex mutex_;
  CUstream downloads_ = nullptr;
  CUstream uploads_ = nullptr;
  std::vector<Event> spare_events_;
};

}  // namespace tensorcall::transport::cuda
