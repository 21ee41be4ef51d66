#include "transport/cuda/ipc/importer.h"

#include <algorithm>

#include <fmt/core.h>

namespace tensorcall::transport::cuda {

namespace {

constexpr const char* kCannotTake = "the receiver has no descriptor to spare for GPU memory (see ulimit -n)";

}  // namespace

// May outlive the borrower. The mailbox is closed by then.
struct Borrower::Loan {
  Loan(Borrower& owner, std::uint64_t loan, std::shared_ptr<Block> memory)
      : borrower(&owner), mailbox(owner.mailbox_), number(loan), block(std::move(memory)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    mailbox->post([borrower = borrower, number = number] { borrower->ended_loans_.push_back(number); });
  }

  Borrower* const borrower;
  const std::shared_ptr<Mailbox> mailbox;
  const std::uint64_t number;
  const std::shared_ptr<Block> block;
};

Borrower::Borrower(Wire& wire, std::shared_ptr<Mailbox> mailbox, std::shared_ptr<const Pairing> pairing)
    : wire_(wire), mailbox_(std::move(mailbox)), pairing_(std::move(pairing)) {}

const Route& Borrower::route_from(int source) const {
  expect(routes_.contains(source));
  return routes_.at(source);
}

std::optional<Arrival::Lent> Borrower::borrow(const Entry& entry, Arrival& arrival) {
  const Route& route = route_from(entry.source);
  const std::shared_ptr<Block> block = block_numbered(entry.block);
  auto loan = std::make_shared<const Loan>(*this, entry.loan, block);
  if (!block) {
    arrival.fail(std::make_exception_ptr(DeviceError(kCannotTake)));
    return std::nullopt;
  }
  expect(route.reach > Reach::host && entry.offset <= block->size() &&
         entry.size <= block->size() - entry.offset);
  return Arrival::Lent{entry, route.target, route.reach == Reach::same_gpu, block, std::move(loan)};
}

void Borrower::flush() {
  while (!ended_loans_.empty()) {
    Frame note = make_note(NoteType::release);
    for (std::size_t i = 0; i != kMostReleases && !ended_loans_.empty(); ++i, ended_loans_.pop_back())
      append(note, ended_loans_.back());
    wire_.post(std::move(note));
  }
}

void Borrower::on_knock() {
  expect(!inlet_);
  std::string refusal = pairing_->allows_ipc ? "the peer takes CUDA tensors on its CPU"
                                             : "the peer's transports do not list it";
  try {
    if (pairing_->allows_ipc && !pairing_->receives_on_cpu()) inlet_.emplace();
  } catch (const Error& error) {
    refusal = fmt::format("the peer {}", error.what());
  }
  Frame note = make_note(inlet_ ? NoteType::door : NoteType::no_door);
  append_text(note, inlet_ ? inlet_->name() : refusal);
  wire_.post(std::move(note));
}

void Borrower::on_probe(const Probe& probe) {
  expect(probe.access <= Access::read);
  collect();
  std::shared_ptr<Block> block = probe.block != 0 ? block_numbered(probe.block) : nullptr;
  if (probe.block != 0 && !blocks_.contains(probe.block))
    return answer(probe.source, {.reason = kCannotTake});
  pairing_->run_elsewhere([this, probe, block = std::move(block), pairing = pairing_, mailbox = mailbox_] {
    mailbox->post([this, source = probe.source, route = find_route(probe, block.get(), *pairing)] {
      answer(source, route);
    });
  });
}

void Borrower::on_collect() {
  collect();
  const auto mapped = std::find_if(routes_.begin(), routes_.end(),
                                   [](const auto& each) { return each.second.reach > Reach::host; });
  expect(mapped != routes_.end());
  pairing_->run_elsewhere(
      [this, gpu = mapped->second.target, blocks = std::exchange(unopened_, {}), mailbox = mailbox_] {
        for (const std::weak_ptr<Block>& each : blocks) {
          try {
            if (const auto block = each.lock()) block->open(*gpu);
          } catch (const DeviceError&) {
            // Whoever needs the block tries again, and reports it.
          }
        }
        mailbox->post([this] { wire_.post(make_note(NoteType::collected)); });
      });
}

// Unmapping may wait for the GPU.
void Borrower::on_forget(std::uint64_t number) {
  collect();
  if (auto known = blocks_.extract(number)) pairing_->run_elsewhere([block = std::move(known.mapped())] {});
}

void Borrower::collect() {
  if (!inlet_) return;
  for (auto& [number, block] : inlet_->collect()) {
    unopened_.push_back(block);
    blocks_.emplace(number, std::move(block));
  }
}

// A block is passed before any note names it. If it is not there all the same, the sender must pass it again.
std::shared_ptr<Block> Borrower::block_numbered(std::uint64_t number) {
  if (!blocks_.contains(number)) collect();
  if (blocks_.contains(number)) return blocks_.at(number);
  wire_.post(make_note(NoteType::missed, number));
  return nullptr;
}

void Borrower::answer(std::int16_t source, const Route& route) {
  if (route.reach != Reach::none) routes_[source] = route;
  Frame note = make_note(NoteType::verdict, Verdict{source, route.reach});
  append_text(note, route.reason);
  wire_.post(std::move(note));
}

}  // namespace tensorcall::transport::cuda
