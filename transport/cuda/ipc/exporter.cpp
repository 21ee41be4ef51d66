#include "transport/cuda/ipc/exporter.h"

namespace tensorcall::transport::cuda {
namespace {

// A model's weights may lie in more blocks than a socket holds, or a process may have descriptors.
constexpr std::size_t kMostUncollected = 16;

}  // namespace

Exporter::Exporter(Wire& wire, std::shared_ptr<TaskInbox> inbox, const PeerConfig& config)
    : wire_(wire), inbox_(std::move(inbox)), config_(config) {}

Exporter::~Exporter() {
  for (const auto& [loan, range] : loans_) range->forsake();
}

bool Exporter::prepare(const Item& item) {
  if (door_ == Door::unknown && !config_.allows_ipc) on_no_door("this agent's transports do not list it");
  if (door_ == Door::unknown) {
    door_ = Door::knocked;
    wire_.post(make_note(NoteType::knock));
  }
  if (door_ != Door::known) return false;

  const auto [known, is_new] = reach_.try_emplace(item.gpu->index(), Reach::none);
  if (is_new || (item.range != nullptr && known->second == Reach::host && untried_.contains(known->first))) {
    known->second = Reach::none;
    probe(item);
  }
  if (known->second <= Reach::host || item.range == nullptr) return known->second != Reach::none;
  Segment& segment = item.range->segment();
  if (passed_.contains(segment.id())) return true;
  if (uncollected_ >= kMostUncollected) {
    if (!std::exchange(collecting_, true)) wire_.post(make_note(NoteType::collect));
    return false;
  }
  pass(segment);
  return true;
}

CudaPath Exporter::path_of(const Item& item) const {
  const auto known = reach_.find(item.gpu->index());
  const Reach reach = known != reach_.end() ? known->second : Reach::none;
  if (reach <= Reach::host || item.range == nullptr || !passed_.contains(item.range->segment().id()))
    return CudaPath::host;
  if (reach == Reach::same_gpu && item.grant == Item::Grant::gift) return CudaPath::given;
  if (reach == Reach::same_gpu && item.grant == Item::Grant::share) return CudaPath::shared;
  return outlet_->is_in_process() ? CudaPath::same_process : CudaPath::ipc;
}

Entry Exporter::lend(const Item& item) {
  Entry entry{
      .source = static_cast<std::int16_t>(item.gpu->index()), .path = path_of(item), .size = item.size};
  if (entry.path == CudaPath::host) return entry;
  const Segment& segment = item.range->segment();
  entry.block = segment.id();
  entry.offset = item.data - segment.data();
  entry.loan = ++last_loan_;
  loans_.emplace(entry.loan, std::shared_ptr<const Range>(item.owner, item.range));
  return entry;
}

void Exporter::on_door(const std::string& name) {
  expect(door_ == Door::knocked);
  door_ = Door::known;
  try {
    outlet_.emplace(name);
  } catch (const Error& refusal) {
    config_.counters->refuse_ipc(refusal.what());
  }
}

void Exporter::on_no_door(std::string reason) {
  door_ = Door::known;
  config_.counters->refuse_ipc(std::move(reason));
}

// A receiver that cannot take the buffers at all may only be short of memory, so it is asked again next time.
void Exporter::on_verdict(const Verdict& verdict, std::string reason) {
  expect(reach_.contains(verdict.source) && verdict.reach <= Reach::same_gpu);
  reach_[verdict.source] = verdict.reach;
  if (verdict.reach == Reach::none) {
    reach_.erase(verdict.source);
  } else if (!reason.empty()) {
    config_.counters->refuse_ipc(std::move(reason));
  }
}

void Exporter::on_collected() noexcept {
  uncollected_ = 0;
  collecting_ = false;
}

void Exporter::on_release(std::uint64_t loan) { expect(loans_.erase(loan) == 1); }

void Exporter::probe(const Item& item) {
  const Gpu& gpu = *item.gpu;
  Probe probe{.source = static_cast<std::int16_t>(gpu.index()), .access = item.access(), .uuid = gpu.uuid()};
  if (const auto mapped = config_.device_map.find(gpu.index()); mapped != config_.device_map.end())
    probe.target = static_cast<std::int16_t>(mapped->second);
  if (item.range == nullptr) {
    untried_.insert(gpu.index());
  } else {
    untried_.erase(gpu.index());
    Segment& segment = item.range->segment();
    if (outlet_ && (passed_.contains(segment.id()) || pass(segment))) probe.block = segment.id();
  }
  wire_.post(make_note(NoteType::probe, probe));
}

// A segment outlives its loans, so no message that is under way refers to one that is forgotten.
bool Exporter::pass(Segment& segment) {
  expect(outlet_.has_value());
  try {
    outlet_->pass(segment.id(), segment.block());
  } catch (const Error& refusal) {
    config_.counters->refuse_ipc(refusal.what());
    return false;
  }
  passed_.insert(segment.id());
  ++uncollected_;
  segment.when_freed([this, inbox = inbox_, id = segment.id()] {
    inbox->post([this, id] {
      if (passed_.erase(id) != 0) wire_.post(make_note(NoteType::forget, id));
    });
  });
  return true;
}

}  // namespace tensorcall::transport::cuda
