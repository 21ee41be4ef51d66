#include "core/os/interruption.h"

#include <utility>

namespace tensorcall::core {
namespace {

thread_local constinit Interruption* current = nullptr;

}  // namespace

[[gnu::hot]] bool Interruption::in_scope() noexcept { return current != nullptr; }

Interruption::Interruption() noexcept : outer_(std::exchange(current, this)) {}
Interruption::~Interruption() { current = outer_; }

bool Interruption::requested() noexcept {
  Interruption* self = current;
  if (self == nullptr) return false;
  if (self->requested_) return true;
  const Time now = Clock::now();
  if (now < self->next_question_) return false;
  if (std::exchange(self->next_question_, now + kAskEvery) == Time()) return false;
  // Whatever runs in there may wait too, and must not ask again.
  current = nullptr;
  self->requested_ = self->ask();
  current = self;
  return self->requested_;
}

}  // namespace tensorcall::core
