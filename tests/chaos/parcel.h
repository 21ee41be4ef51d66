// A request or a reply in which every byte can be checked. Its body is a stretch of noise that all ranks
// know, and a checksum of its label says which stretch.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <tensorcall/tensorcall.h>

namespace chaos {

namespace tc = tensorcall;

inline constexpr std::uint64_t kMaxBody = 4 << 20;

struct Label {
  std::uint64_t call = 0;
  // The process that wrote it.
  std::uint64_t life = 0;
  std::uint64_t bytes = 0;
  // What a request asks for.
  std::uint64_t reply_bytes = 0;
  std::uint64_t delay_ms = 0;
  std::uint64_t reply_mode = 0;
};

class Parcel {
 public:
  // Throws std::length_error past kMaxBody.
  explicit Parcel(const Label& label);
  // Wipes the bytes, so that a library that reads them too late sends wrong ones.
  ~Parcel();

  // In a form that travels in that mode. The first borrows from the parcel.
  tc::Value lend(tc::Mode mode) const;
  tc::Value copy(tc::Mode mode) const;
  void flip_a_bit() { bytes_.back() ^= 1; }

  // Nothing if a byte is wrong.
  static std::optional<Label> open(const tc::Value& value);

 private:
  std::vector<char> bytes_;
};

}  // namespace chaos
