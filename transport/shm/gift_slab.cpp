#include "transport/shm/gift_slab.h"

#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

// No other tensor lies in them.
core::Pages pages_around(std::byte* data, std::size_t size) noexcept {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(data) % core::page_size();
  return {data - lead, core::round_up(lead + size, core::page_size())};
}

}  // namespace

class GiftSlab::Gift final : public SlabHold {
 public:
  Gift(std::shared_ptr<GiftSlab> slab, std::byte* data, std::size_t size)
      : SlabHold(std::move(slab), size), pages(pages_around(data, size)) {}
  ~Gift() override { static_cast<GiftSlab&>(*slab()).release(*this); }

  bool has_other_readers() const noexcept { return is_lent() || is_exported(); }

  const core::Pages pages;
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
            if (!in_file_.empty()) make_private();
          },
          [this] { mutex_.unlock(); }) {}

GiftSlab::~GiftSlab() {
  if (is_closed_) retention_->leftovers.fetch_sub(1, std::memory_order_relaxed);
}

Buffer GiftSlab::take(std::size_t offset, std::size_t size) {
  retention_->bytes.fetch_add(size, std::memory_order_relaxed);
  const std::lock_guard lock(mutex_);
  auto gift = detail::make_ref<Gift>(shared_from_this(), data() + offset, size);
  in_file_.insert(gift.get());
  return {data() + offset, size, std::move(gift)};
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
void GiftSlab::release(const Gift& gift) noexcept {
  if (lineage_.forked()) return core::free_pages(gift.pages, core::Backing::anonymous);
  retention_->bytes.fetch_sub(gift.size(), std::memory_order_relaxed);
  const std::lock_guard lock(mutex_);
  if (is_private()) core::free_pages(gift.pages, core::Backing::anonymous);
  if (in_file_.erase(&gift) == 0) return;
  const bool is_for_good = is_closed_ || is_private();
  if (in_file_.empty() && !is_for_good) return vacated_.clear();
  if (!gift.has_other_readers()) vacated_.push_back(gift.pages);
  if (is_for_good) free_vacated();
}

// If that fails, the child reads the file, whose pages must then stay.
void GiftSlab::make_private() noexcept {
  free_vacated();
  if (!is_private()) {
    shared_ = mapping().duplicate();
    is_private_.store(shared_.data() != nullptr && mapping().replace_with(spare_), std::memory_order_relaxed);
  }
  for (const Gift* gift : std::exchange(in_file_, {})) {
    if (is_private() && !gift->has_other_readers()) move_out_of_file(gift->pages, mapping(), shared_);
  }
}

void GiftSlab::free_vacated() noexcept {
  std::byte* const file = is_private() ? shared_.data() : data();
  for (const core::Pages pages : vacated_)
    core::free_pages({file + (pages.data() - data()), pages.size()}, core::Backing::shared_file);
  vacated_.clear();
}

}  // namespace tensorcall::transport
