#include "core/interruption.h"

#include <utility>

namespace tensorcall::core {

thread_local constinit Interruption* Interruption::current_ = nullptr;

Interruption::Interruption() noexcept : outer_(std::exchange(current_, this)) {}
Interruption::~Interruption() { current_ = outer_; }

bool Interruption::requested() noexcept {
  Interruption* self = current_;
  if (self == nullptr) return false;
  if (self->requested_) return true;
  const Time now = Clock::now();
  if (now < self->next_question_) return false;
  if (std::exchange(self->next_question_, now + kAskEvery) == Time()) return false;
  // Whatever runs in there may wait too, and must not ask again.
  current_ = nullptr;
  self->requested_ = self->ask();
  current_ = self;
  return self->requested_;
}

}  // namespace tensorcall::core
