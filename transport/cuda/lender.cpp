#include "transport/cuda/lender.h"

namespace tensorcall::transport::cuda {
namespace {

// A model's weights may lie in more blocks than a socket holds, or a process may have descriptors.
constexpr std::size_t kMostUncollected = 16;

CudaPath path_of(Staged::Grant grant, Reach reach, bool in_process) noexcept {
  if (reach == Reach::same_gpu && grant == Staged::Grant::gift) return CudaPath::given;
  if (reach == Reach::same_gpu && grant == Staged::Grant::share) return CudaPath::shared;
  return in_process ? CudaPath::same_process : CudaPath::ipc;
}

}  // namespace

Lender::Lender(Wire& wire, std::shared_ptr<Mailbox> mailbox, const Pairing& pairing)
    : wire_(wire), mailbox_(std::move(mailbox)), pairing_(pairing) {}

Lender::~Lender() {
  for (const auto& [loan, range] : loans_) range->forsake();
}

bool Lender::prepare(const Staged::Item& item) {
  if (door_ == Door::unknown && !pairing_.allows_ipc) on_no_door("this agent's transports do not list it");
  if (door_ == Door::unknown) {
    door_ = Door::knocked;
    wire_.post(make_note(NoteType::knock));
  }
  if (door_ != Door::known) return false;

  const auto [known, is_new] = reach_.try_emplace(item.gpu().index(), Reach::none);
  if (is_new) probe(item);
  Segment& segment = item.range->segment();
  if (known->second <= Reach::host) return known->second == Reach::host;
  if (passed_.contains(segment.id())) return true;
  if (uncollected_ >= kMostUncollected) {
    if (!std::exchange(collecting_, true)) wire_.post(make_note(NoteType::collect));
    return false;
  }
  pass(segment);
  return true;
}

Entry Lender::lend(const Staged::Item& item) {
  Entry entry{.source = static_cast<std::int16_t>(item.gpu().index()), .size = item.size};
  const Reach reach = reach_.at(entry.source);
  const Segment& segment = item.range->segment();
  if (reach > Reach::host && passed_.contains(segment.id())) {
    entry.path = path_of(item.grant, reach, outlet_->is_in_process());
    entry.block = segment.id();
    entry.offset = item.data - segment.data();
    entry.loan = ++last_loan_;
    loans_.emplace(entry.loan, item.range);
  }
  pairing_.tally->count_sent(entry.path);
  return entry;
}

void Lender::on_door(const std::string& name) {
  expect(door_ == Door::knocked);
  door_ = Door::known;
  try {
    outlet_.emplace(name);
  } catch (const Error& refusal) {
    pairing_.tally->refuse_ipc(refusal.what());
  }
}

void Lender::on_no_door(std::string reason) {
  door_ = Door::known;
  pairing_.tally->refuse_ipc(std::move(reason));
}

// A receiver that cannot take the buffers at all may only be short of memory, so it is asked again next time.
void Lender::on_verdict(const Verdict& verdict, std::string reason) {
  expect(reach_.contains(verdict.source) && verdict.reach <= Reach::same_gpu);
  reach_[verdict.source] = verdict.reach;
  if (verdict.reach == Reach::none) {
    reach_.erase(verdict.source);
  } else if (!reason.empty()) {
    pairing_.tally->refuse_ipc(std::move(reason));
  }
}

void Lender::on_collected() noexcept {
  uncollected_ = 0;
  collecting_ = false;
}

void Lender::on_release(std::uint64_t loan) { expect(loans_.erase(loan) == 1); }

void Lender::probe(const Staged::Item& item) {
  const Gpu& gpu = item.gpu();
  Probe probe{.source = static_cast<std::int16_t>(gpu.index()), .access = item.access(), .uuid = gpu.uuid()};
  if (const auto mapped = pairing_.device_map.find(gpu.index()); mapped != pairing_.device_map.end())
    probe.target = static_cast<std::int16_t>(mapped->second);
  Segment& segment = item.range->segment();
  if (outlet_ && (passed_.contains(segment.id()) || pass(segment))) probe.block = segment.id();
  wire_.post(make_note(NoteType::probe, probe));
}

// A segment outlives its loans, so no message that is under way refers to one that is forgotten.
bool Lender::pass(Segment& segment) {
  expect(outlet_.has_value());
  try {
    outlet_->pass(segment.id(), segment.block());
  } catch (const Error& refusal) {
    pairing_.tally->refuse_ipc(refusal.what());
    return false;
  }
  passed_.insert(segment.id());
  ++uncollected_;
  segment.when_freed([this, mailbox = mailbox_, id = segment.id()] {
    mailbox->post([this, id] {
      if (passed_.erase(id) != 0) wire_.post(make_note(NoteType::forget, id));
    });
  });
  return true;
}

}  // namespace tensorcall::transport::cuda
