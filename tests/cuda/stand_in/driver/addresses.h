// The unified address space. A device address lies in pages that the host can neither read nor write, and its
// bytes lie elsewhere, where only the driver finds them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "context.h"
#include "ledger.h"
#include "machine.h"

namespace stand_in {

// What fresh memory holds.
inline constexpr int kGarbage = 0xa5;

// Anonymous pages. A forked child does not get them.
class Pages {
 public:
  Pages(std::size_t size, int protection);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  std::byte* data() const { return data_; }
  CUdeviceptr address() const { return reinterpret_cast<CUdeviceptr>(data_); }

 private:
  std::byte* data_;
  std::size_t size_;
};

// The result of one cuMemAlloc, cuMemHostAlloc or cuMemMap. Queued work shares ownership of it.
struct Region {
  enum class Kind : std::uint8_t { allocated, pinned, mapped };

  Kind kind;
  CUdeviceptr start;
  std::size_t size;
  std::byte* bytes;
  std::array<CUmemAccess_flags, kGpus> access;
  Context* context;  // Null if mapped.
  std::shared_ptr<Charge> charge;
  std::unique_ptr<Pages> addresses;
  std::unique_ptr<Pages> storage;
};

// By their starts.
using Regions = std::map<CUdeviceptr, std::shared_ptr<Region>>;

void add_region(Region region);
// Aborts if queued work refers to it.
void remove_region(CUdeviceptr start);
// The one that contains `address`, or null.
Region* region_at(CUdeviceptr address);
bool any_region_in(CUdeviceptr start, std::size_t size);

}  // namespace stand_in
