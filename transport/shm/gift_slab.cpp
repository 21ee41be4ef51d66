#include "transport/shm/gift_slab.h"

#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

core::Pages whole_pages_in(std::byte* data, std::size_t size) noexcept {
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(data) % core::page_size();
  if (lead >= size) return {};
  return {data + lead, (size - lead) / core::page_size() * core::page_size()};
}

}  // namespace

class GiftSlab::Gift final : public SlabHold {
 public:
  Gift(std::shared_ptr<GiftSlab> slab, std::byte* data, std::size_t size)
      : SlabHold(std::move(slab), size), data_(data) {}
  ~Gift() override {
    if (lineage_.forked()) return;
    auto& own = static_cast<GiftSlab&>(*slab());
    own.retention_->bytes.fetch_sub(size(), std::memory_order_relaxed);
    own.release(is_lent() || has_uncounted_reader() ? core::Pages() : whole_pages_in(data_, size()));
  }

 private:
  std::byte* const data_;
  const core::Lineage lineage_;
};

std::shared_ptr<GiftSlab> GiftSlab::map(core::Descriptor file, std::shared_ptr<void> share,
                                        std::shared_ptr<Retention> retention) {
  core::Mapping spare = core::Mapping::spare(file, checked_size_of(file));
  return std::make_shared<GiftSlab>(file, std::move(share), std::move(retention), std::move(spare));
}

GiftSlab::GiftSlab(core::Descriptor& file, std::shared_ptr<void> share, std::shared_ptr<Retention> retention,
                   core::Mapping spare)
    : Slab(file, std::move(share), core::Mapping::always_shared(file, spare.size())),
      retention_(std::move(retention)),
      spare_(std::move(spare)),
      fork_hook_(
          [this] {
            mutex_.lock();
            if (gifts_ != 0 && !is_private())
              is_private_.store(mapping().replace_with(spare_), std::memory_order_relaxed);
          },
          [this] { mutex_.unlock(); }) {}

GiftSlab::~GiftSlab() {
  if (is_closed_) retention_->leftovers.fetch_sub(1, std::memory_order_relaxed);
}

Buffer GiftSlab::take(std::size_t offset, std::size_t size) {
  retention_->bytes.fetch_add(size, std::memory_order_relaxed);
  const std::lock_guard lock(mutex_);
  ++gifts_;
  return {data() + offset, size, detail::make_ref<Gift>(shared_from_this(), data() + offset, size)};
}

void GiftSlab::trim() noexcept {
  const std::lock_guard lock(mutex_);
  free_vacated();
}

void GiftSlab::close() noexcept {
  retention_->leftovers.fetch_add(1, std::memory_order_relaxed);
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  free_vacated();
}

// The gift still has its hold.
void GiftSlab::release(core::Pages own) noexcept {
  const std::lock_guard lock(mutex_);
  if (--gifts_ == 0 && !is_closed_) return vacated_.clear();
  if (!own.empty()) vacated_.push_back(own);
  if (is_closed_) free_vacated();
}

void GiftSlab::free_vacated() noexcept {
  for (const core::Pages pages : vacated_) core::free_pages(pages, core::Backing::shared_file);
  vacated_.clear();
}

}  // namespace tensorcall::transport
