// DLPack's ABI, version 1. Distributions still ship a header without the versioned parts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorcall::python::dlpack {

inline constexpr std::uint32_t kMajor = 1;

inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;
inline constexpr std::int32_t kCudaPinnedHost = 3;
inline constexpr std::int32_t kRocmPinnedHost = 11;

// Among a Versioned's flags.
inline constexpr std::uint64_t kReadOnly = 1;

struct ElementType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  bool operator==(const ElementType&) const = default;
};

struct Description {
  std::byte* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  ElementType type;
  const std::int64_t* shape;
  // Null means row-major.
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

// In a capsule named "dltensor".
struct Managed {
  Description tensor;
  void* context;
  void (*deleter)(Managed*);
};

// In a capsule named "dltensor_versioned".
struct Versioned {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Description tensor;
};

// In a capsule named "dlpack_exchange_api". The functions return 0, or set a Python error.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  void* export_owning;
  // Takes over the tensor.
  int (*import_owning)(Versioned* tensor, void** object);
  // The description is valid until Python runs again. May be null.
  int (*describe)(void* object, Description* description);
  void* current_stream;
};

}  // namespace tensorcall::python::dlpack
