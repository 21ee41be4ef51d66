#include "transport/shm/slab.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include <tensorcall/error.h>

#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

constexpr std::size_t kTrailerBytes = core::Mapping::kPage;

std::size_t page_size() { return static_cast<std::size_t>(::getpagesize()); }

// A peer finds the trailer at the end of its mapping, which is whole pages of the kernel's own size. The last
// one holds no tensor, since it stays writable in a read-only slab.
std::size_t file_size(std::size_t capacity) { return core::round_up(capacity, page_size()) + page_size(); }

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
      capacity_(mapping_.size() - kTrailerBytes) {
  std::memcpy(&id_, core::random_bytes(sizeof id_).data(), sizeof id_);
  trailer().id = id_;
}

Slab::Slab(core::Descriptor file, std::shared_ptr<void> share, bool read_only)
    : share_(std::move(share)), mapping_(map_shared_file(file)), read_only_(read_only) {
  if (mapping_.size() <= kTrailerBytes) throw SerializationError("the peer sent a slab that is too small");
  capacity_ = mapping_.size() - kTrailerBytes;
  id_ = trailer().id;
  if (read_only)
    core::check(::mprotect(data(), mapping_.size() - page_size(), PROT_READ), "cannot protect shared memory");
  if (share_) file_ = std::move(file);
}

}  // namespace tensorcall::transport
