#include "gateway/protocol.h"

#include <algorithm>
#include <limits>

#include <fmt/core.h>
#include <thrift/protocol/TBinaryProtocol.h>
#include <thrift/protocol/TCompactProtocol.h>
#include <thrift/protocol/TProtocolDecorator.h>

#include "gateway/values.h"

namespace tensorcall::gateway {
namespace {

namespace protocols = apache::thrift::protocol;
using protocols::TType;

// Generated code resizes a list to the length that it claims, and Thrift's own limit is for each list alone.
// This one is for all together. An element takes at least a byte, so no more can come than the message has.
class CountingReader final : public protocols::TProtocolDecorator {
 public:
  CountingReader(const Protocol& protocol, std::uint32_t message_bytes)
      : TProtocolDecorator(protocol), most_(std::min(message_bytes, kMostValues)) {}

  std::uint32_t readListBegin_virt(TType& type, std::uint32_t& size) override {
    return counted(TProtocolDecorator::readListBegin_virt(type, size), size);
  }
  std::uint32_t readSetBegin_virt(TType& type, std::uint32_t& size) override {
    return counted(TProtocolDecorator::readSetBegin_virt(type, size), size);
  }
  std::uint32_t readMapBegin_virt(TType& keys, TType& values, std::uint32_t& size) override {
    return counted(TProtocolDecorator::readMapBegin_virt(keys, values, size), size);
  }

 private:
  std::uint32_t counted(std::uint32_t result, const std::uint32_t& size) {
    if ((count_ += size) <= most_) return result;
    throw protocols::TProtocolException(most_ == kMostValues
                                            ? fmt::format("it has more than {} values", kMostValues)
                                            : "it claims more values than it has bytes");
  }

  const std::uint32_t most_;
  std::uint64_t count_ = 0;
};

// Thrift multiplies a claimed length by the size of an element in an `int`, which may overflow.
// CountingReader makes that check needless.
template <class Base>
class WithoutLengthCheck : public Base {
 public:
  using Base::Base;

  void checkReadBytesAvailable(protocols::TList& /*list*/) override {}
  void checkReadBytesAvailable(protocols::TSet& /*set*/) override {}
  void checkReadBytesAvailable(protocols::TMap& /*map*/) override {}
};

using CompactProtocol = WithoutLengthCheck<protocols::TCompactProtocolT<MemoryBuffer>>;

// Thrift's binary protocol casts a peer's byte to an enumeration, which is undefined for most values. This
// one looks at each such byte first.
class BinaryProtocol final : public WithoutLengthCheck<protocols::TBinaryProtocolT<MemoryBuffer>> {
 public:
  using WithoutLengthCheck::WithoutLengthCheck;

  std::uint32_t readMessageBegin_virt(std::string& name, protocols::TMessageType& type,
                                      std::int32_t& number) override {
    check_type_at(3, protocols::T_ONEWAY);
    return readMessageBegin(name, type, number);
  }
  std::uint32_t readFieldBegin_virt(std::string& name, TType& type, std::int16_t& id) override {
    check_type_at(0);
    return readFieldBegin(name, type, id);
  }
  std::uint32_t readListBegin_virt(TType& type, std::uint32_t& size) override {
    check_type_at(0);
    return readListBegin(type, size);
  }
  std::uint32_t readSetBegin_virt(TType& type, std::uint32_t& size) override {
    check_type_at(0);
    return readSetBegin(type, size);
  }
  std::uint32_t readMapBegin_virt(TType& keys, TType& values, std::uint32_t& size) override {
    check_type_at(0);
    check_type_at(1);
    return readMapBegin(keys, values, size);
  }

 private:
  // If the message ends before that byte, Thrift says so.
  void check_type_at(std::uint32_t offset, int last = protocols::T_LIST) {
    std::uint32_t length = offset + 1;
    const std::uint8_t* const bytes = trans_->borrow(nullptr, &length);
    if (bytes != nullptr && bytes[offset] > last)
      throw protocols::TProtocolException(fmt::format("it has the unknown type {}", bytes[offset]));
  }
};

Protocol protocol_over(const std::shared_ptr<MemoryBuffer>& buffer, Dialect dialect,
                       std::int32_t longest_string) {
  if (dialect == Dialect::compact) return std::make_shared<CompactProtocol>(buffer, longest_string, 0);
  return std::make_shared<BinaryProtocol>(buffer, longest_string, 0, true, true);
}

}  // namespace

std::shared_ptr<apache::thrift::TConfiguration> unlimited_messages() {
  constexpr int kMost = std::numeric_limits<int>::max();
  return std::make_shared<apache::thrift::TConfiguration>(kMost, kMost, 2 * kDeepestValue);
}

Protocol reader_of(std::span<std::uint8_t> message) {
  const auto size = static_cast<std::int32_t>(message.size());
  const auto buffer =
      std::make_shared<MemoryBuffer>(message.data(), size, MemoryBuffer::OBSERVE, unlimited_messages());
  return std::make_shared<CountingReader>(protocol_over(buffer, Dialect{message.front()}, size), size);
}

Protocol writer_to(const std::shared_ptr<MemoryBuffer>& buffer, Dialect dialect) {
  return protocol_over(buffer, dialect, 0);
}

}  // namespace tensorcall::gateway
