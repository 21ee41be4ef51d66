#include "transport/cuda/ipc/importer.h"

#include <algorithm>

#include <fmt/core.h>

namespace tensorcall::transport::cuda {

namespace {

constexpr const char* kCannotTake = "the receiver has no descriptor to spare for GPU memory (see ulimit -n)";

}  // namespace

// May outlive the importer. The inbox is closed by then.
struct Importer::Loan {
  Loan(Importer& owner, std::uint64_t loan, std::shared_ptr<Block> memory)
      : importer(&owner), inbox(owner.inbox_), number(loan), block(std::move(memory)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    inbox->post([importer = importer, number = number] { importer->ended_loans_.push_back(number); });
  }

  Importer* const importer;
  const std::shared_ptr<TaskInbox> inbox;
  const std::uint64_t number;
  const std::shared_ptr<Block> block;
};

Importer::Importer(Wire& wire, std::shared_ptr<TaskInbox> inbox, std::shared_ptr<const PeerConfig> config)
    : wire_(wire), inbox_(std::move(inbox)), config_(std::move(config)) {}

const Route& Importer::route_from(int source) const {
  expect(routes_.contains(source));
  return routes_.at(source);
}

std::optional<PendingTensors::Lent> Importer::borrow(const Entry& entry, PendingTensors& arrival) {
  const Route& route = route_from(entry.source);
  const std::shared_ptr<Block> block = block_numbered(entry.block);
  auto loan = std::make_shared<const Loan>(*this, entry.loan, block);
  if (!block) {
    arrival.fail(std::make_exception_ptr(DeviceError(kCannotTake)));
    return std::nullopt;
  }
  expect(route.reach > Reach::host && entry.offset <= block->size() &&
         entry.size <= block->size() - entry.offset);
  return PendingTensors::Lent{entry, route.target, route.reach == Reach::same_gpu, block, std::move(loan)};
}

void Importer::flush() {
  while (!ended_loans_.empty()) {
    Frame note = make_note(NoteType::release);
    for (std::size_t i = 0; i != kMostReleases && !ended_loans_.empty(); ++i, ended_loans_.pop_back())
      append(note, ended_loans_.back());
    wire_.post(std::move(note));
  }
}

void Importer::on_knock() {
  expect(!inlet_);
  std::string refusal =
      config_->allows_ipc ? "the peer takes CUDA tensors on its CPU" : "the peer's transports do not list it";
  try {
    if (config_->allows_ipc && !config_->receives_on_cpu()) inlet_.emplace();
  } catch (const Error& error) {
    refusal = fmt::format("the peer {}", error.what());
  }
  Frame note = make_note(inlet_ ? NoteType::door : NoteType::no_door);
  append_text(note, inlet_ ? inlet_->name() : refusal);
  wire_.post(std::move(note));
}

void Importer::on_probe(const Probe& probe) {
  expect(probe.access <= Access::read);
  collect();
  std::shared_ptr<Block> block = probe.block != 0 ? block_numbered(probe.block) : nullptr;
  if (probe.block != 0 && !blocks_.contains(probe.block))
    return answer(probe.source, {.reason = kCannotTake});
  config_->run_elsewhere([this, probe, block = std::move(block), config = config_, inbox = inbox_] {
    inbox->post([this, source = probe.source, route = find_route(probe, block.get(), *config)] {
      answer(source, route);
    });
  });
}

void Importer::on_collect() {
  collect();
  const auto mapped = std::find_if(routes_.begin(), routes_.end(),
                                   [](const auto& each) { return each.second.reach > Reach::host; });
  expect(mapped != routes_.end());
  config_->run_elsewhere(
      [this, gpu = mapped->second.target, blocks = std::exchange(unopened_, {}), inbox = inbox_] {
        for (const std::weak_ptr<Block>& each : blocks) {
          try {
            if (const auto block = each.lock()) block->open(*gpu);
          } catch (const DeviceError&) {
            // Whoever needs the block tries again, and reports it.
          }
        }
        inbox->post([this] { wire_.post(make_note(NoteType::collected)); });
      });
}

// Unmapping may wait for the GPU.
void Importer::on_forget(std::uint64_t number) {
  collect();
  if (auto known = blocks_.extract(number)) config_->run_elsewhere([block = std::move(known.mapped())] {});
}

void Importer::collect() {
  if (!inlet_) return;
  for (auto& [number, block] : inlet_->collect()) {
    unopened_.push_back(block);
    blocks_.emplace(number, std::move(block));
  }
}

// A block is passed before any note names it. If it is not there all the same, the sender must pass it again.
std::shared_ptr<Block> Importer::block_numbered(std::uint64_t number) {
  if (!blocks_.contains(number)) collect();
  if (blocks_.contains(number)) return blocks_.at(number);
  wire_.post(make_note(NoteType::missed, number));
  return nullptr;
}

void Importer::answer(std::int16_t source, const Route& route) {
  if (route.reach != Reach::none) routes_[source] = route;
  Frame note = make_note(NoteType::verdict, Verdict{source, route.reach});
  append_text(note, route.reason);
  wire_.post(std::move(note));
}

}  // namespace tensorcall::transport::cuda
