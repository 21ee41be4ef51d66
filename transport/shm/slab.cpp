#include "transport/shm/slab.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include <tensorcall/error.h>

#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

using core::page_size;

// A peer finds the trailer in the last page of its mapping, whatever size the kernel's pages have. That page
// holds no tensor, since it stays writable in a read-only slab, and a gift's pages may be freed.
std::size_t file_size(std::size_t capacity) { return core::round_up(capacity, page_size()) + page_size(); }

// The storage of what `SlabHold::privately` returns.
struct PrivateView final : core::Exportable {
  PrivateView(Buffer shared, core::Mapping copy, std::size_t lead) noexcept
      : original(std::move(shared)), mapping(std::move(copy)), data(mapping.data() + lead) {}

  bool can_be_given() const noexcept override { return false; }

  std::optional<Place> export_place(const Buffer& part) override {
    const Buffer shared = original.slice(part.data() - data, part.size());
    const std::optional<Place> place = of(shared)->export_place(shared);
    if (!place || std::memcmp(part.data(), shared.data(), part.size()) != 0) return std::nullopt;
    return Place{place->file, place->offset, false};
  }

  const Buffer original;
  const core::Mapping mapping;
  // Where the original starts.
  std::byte* const data;
};

}  // namespace

DescriptorQuota::DescriptorQuota() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  left_ = std::make_shared<std::atomic<long>>(std::min<rlim_t>(limit.rlim_cur / 4, 8192));
}

std::shared_ptr<void> DescriptorQuota::take() const {
  const bool granted = left_->fetch_sub(1) > 0;
  std::shared_ptr<void> share(left_.get(), [left = left_](void*) { left->fetch_add(1); });
  return granted ? share : nullptr;
}

Slab::Slab(std::size_t capacity, std::shared_ptr<void> share)
    : share_(std::move(share)),
      file_(create_shared_file("tensorcall-slab", file_size(capacity))),
      mapping_(core::Mapping::shared(file_, file_size(capacity))),
      capacity_(mapping_.size() - page_size()) {
  std::memcpy(&id_, core::random_bytes(sizeof id_).data(), sizeof id_);
  trailer().id = id_;
}

Slab::Slab(core::Descriptor file, std::shared_ptr<void> share, bool read_only)
    : Slab(file, std::move(share), core::Mapping::shared(file, checked_size_of(file))) {
  if (read_only) read_only_.emplace(std::span(data(), capacity_));
}

Slab::Slab(core::Descriptor& file, std::shared_ptr<void> share, core::Mapping mapping)
    : share_(std::move(share)), mapping_(std::move(mapping)) {
  if (mapping_.size() <= page_size()) throw SerializationError("the peer sent a slab that is too small");
  capacity_ = mapping_.size() - page_size();
  id_ = trailer().id;
  if (share_) file_ = std::move(file);
}

Buffer SlabHold::privately(const Buffer& part) {
  if (!slab_->file() || slab_->is_private() || part.size() == 0) return Buffer::copy_of(part.bytes());
  const auto offset = static_cast<std::size_t>(part.data() - slab_->data());
  const std::size_t lead = offset % page_size();
  auto view = detail::make_ref<PrivateView>(
      part, core::Mapping::copy_on_write(slab_->file(), lead + part.size(), offset - lead), lead);
  const std::byte* data = view->data;
  return {data, part.size(), std::move(view)};
}

std::optional<SlabHold::Place> SlabHold::export_place(const Buffer& part) {
  if (!slab_->file() || slab_->is_private()) return std::nullopt;
  exported_.store(true, std::memory_order_relaxed);
  return Place{slab_->file().get(), static_cast<std::size_t>(part.data() - slab_->data()), !is_read_only()};
}

}  // namespace tensorcall::transport
