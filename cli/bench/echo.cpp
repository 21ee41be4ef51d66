#include "cli/bench/echo.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include <fmt/core.h>

namespace tensorcall::bench {
namespace {

// An echo shorter than a stamp carries the stamp's first bytes, and those must include the audit bit.
static_assert(std::endian::native == std::endian::little);
constexpr std::uint64_t kAuditBit = 1;
constexpr std::size_t kWord = sizeof(std::uint64_t);

bool is_audit(std::uint64_t stamp) { return (stamp & kAuditBit) != 0; }

// The first word is the seed itself. The step is odd, so no two words of a message are equal.
std::uint64_t pattern_word(std::uint64_t seed, std::size_t offset) {
  return seed + offset / kWord * 0x9e3779b97f4a7c15;
}

// What a call writes and checks: all of an audit, or else the stamp alone.
template <class Span>
Span covered(Span bytes, std::uint64_t stamp) {
  return is_audit(stamp) ? bytes : bytes.first(std::min(bytes.size(), kWord));
}

void check_size(std::size_t size, std::size_t expected) {
  if (size != expected)
    throw std::runtime_error(fmt::format("{} bytes arrived instead of {}", size, expected));
}

}  // namespace

void fill_pattern(ByteSpan bytes, std::uint64_t seed) {
  std::size_t offset = 0;
  for (; offset + kWord <= bytes.size(); offset += kWord) {
    const std::uint64_t word = pattern_word(seed, offset);
    std::memcpy(&bytes[offset], &word, kWord);
  }
  const std::uint64_t last = pattern_word(seed, offset);
  if (offset < bytes.size()) std::memcpy(&bytes[offset], &last, bytes.size() - offset);
}

void check_pattern(ConstByteSpan bytes, std::uint64_t seed) {
  const auto check = [&](std::size_t offset, std::size_t size) {
    const std::uint64_t word = pattern_word(seed, offset);
    if (std::memcmp(&bytes[offset], &word, size) == 0) return;
    throw std::runtime_error(fmt::format("what arrived is not what was sent, near byte {}", offset));
  };
  std::size_t offset = 0;
  for (; offset + kWord <= bytes.size(); offset += kWord) check(offset, kWord);
  if (offset < bytes.size()) check(offset, bytes.size() - offset);
}

void answer_echo(ConstByteSpan request, ByteSpan reply) {
  check_size(request.size(), reply.size());
  if (request.empty()) return;
  std::uint64_t stamp = 0;
  std::memcpy(&stamp, request.data(), std::min(request.size(), kWord));
  if (is_audit(stamp)) check_pattern(request, stamp);
  fill_pattern(covered(reply, stamp), ~stamp);
}

bool EchoRun::start(ByteSpan request) {
  if (over_) return false;
  over_ = sampler_.done();
  stamp_ = (calls_ << 1) | (calls_ == 0 || over_ ? kAuditBit : 0);
  ++calls_;
  size_ = request.size();
  fill_pattern(covered(request, stamp_), stamp_);
  if (pause_) pause_();
  sampler_.start();
  return true;
}

void EchoRun::stop(ConstByteSpan reply) {
  if (!is_audit(stamp_)) sampler_.stop();
  check_size(reply.size(), size_);
  check_pattern(covered(reply, stamp_), ~stamp_);
}

// Relaxed: it is only a count, with one writer.
void Meter::check(ConstByteSpan reply) {
  const std::uint64_t answered = answered_.load(std::memory_order_relaxed);
  if (reply.size() != sizeof(Stamp)) throw std::runtime_error("a reply has the wrong size");
  check_pattern(reply, ~(2 * answered));
  answered_.store(answered + 1, std::memory_order_relaxed);
}

}  // namespace tensorcall::bench
