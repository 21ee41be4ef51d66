#include "transport/cuda/driver/copy_kernel.h"

#include <algorithm>
#include <array>

namespace tensorcall::transport::cuda {
namespace {

// The copies travel as the kernel's argument, which may have 4 KiB. So there is no table to upload and keep.
using CopyTable = std::array<core::DeviceCopy, 170>;
static_assert(sizeof(core::DeviceCopy) == 24 && sizeof(CopyTable) == 4080, "as in the source below");

constexpr unsigned kThreadsPerBlock = 256;
constexpr std::size_t kBytesPerBlock = std::size_t{16} << 10;
// All copies of a launch get as many, and those of the small ones are idle.
constexpr std::size_t kMostBlocksPerCopy = 128;

// In PTX, so that building the library needs no CUDA compiler. Each row of the grid makes one copy: in words
// of 16 bytes if both ends are aligned, and whatever is left in bytes.
constexpr const char* kCopyKernelSource = R"(
.version 6.0
.target sm_70
.address_size 64

.visible .entry copy_all(.param .align 8 .b8 copies[4080]) {
  .reg .pred %is_done, %is_unaligned;
  .reg .b32 %row, %block, %blocks, %thread, %threads, %word<4>;
  .reg .b64 %copy, %to, %from, %size, %first, %step, %in_words, %at, %stride, %source, %target;

  mov.u32 %row, %ctaid.y;
  mov.u64 %copy, copies;
  mad.wide.u32 %copy, %row, 24, %copy;
  ld.param.u64 %to, [%copy];
  ld.param.u64 %from, [%copy + 8];
  ld.param.u64 %size, [%copy + 16];

  mov.u32 %block, %ctaid.x;
  mov.u32 %blocks, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  mad.lo.u32 %thread, %block, %threads, %thread;
  cvt.u64.u32 %first, %thread;
  mul.wide.u32 %step, %blocks, %threads;

  or.b64 %at, %to, %from;
  and.b64 %at, %at, 15;
  setp.ne.u64 %is_unaligned, %at, 0;
  and.b64 %in_words, %size, -16;
  selp.b64 %in_words, 0, %in_words, %is_unaligned;
  shl.b64 %at, %first, 4;
  shl.b64 %stride, %step, 4;
NEXT_WORD:
  setp.ge.u64 %is_done, %at, %in_words;
  @%is_done bra BYTES;
  add.u64 %source, %from, %at;
  add.u64 %target, %to, %at;
  ld.global.v4.b32 {%word0, %word1, %word2, %word3}, [%source];
  st.global.v4.b32 [%target], {%word0, %word1, %word2, %word3};
  add.u64 %at, %at, %stride;
  bra NEXT_WORD;

BYTES:
  add.u64 %at, %in_words, %first;
NEXT_BYTE:
  setp.ge.u64 %is_done, %at, %size;
  @%is_done ret;
  add.u64 %source, %from, %at;
  add.u64 %target, %to, %at;
  ld.global.u8 %word0, [%source];
  st.global.u8 [%target], %word0;
  add.u64 %at, %at, %step;
  bra NEXT_BYTE;
}
)";

}  // namespace

// The module lasts as long as its context.
bool CopyKernel::load() {
  std::call_once(loaded_, [this] {
    CUmodule module = nullptr;
    if (api().cuModuleLoadData(&module, kCopyKernelSource) != CUDA_SUCCESS ||
        api().cuModuleGetFunction(&function_, module, "copy_all") != CUDA_SUCCESS) {
      function_ = nullptr;
    }
  });
  return function_ != nullptr;
}

void CopyKernel::launch(std::span<const core::DeviceCopy> copies, CUstream stream) const {
  CopyTable table{};
  void* argument = table.data();
  while (!copies.empty()) {
    const std::span some = copies.first(std::min(copies.size(), table.size()));
    copies = copies.subspan(some.size());
    std::ranges::copy(some, table.begin());
    const std::size_t largest = std::ranges::max(some, {}, &core::DeviceCopy::size).size;
    const auto columns = static_cast<unsigned>(std::min(largest / kBytesPerBlock + 1, kMostBlocksPerCopy));
    check(api().cuLaunchKernel(function_, columns, static_cast<unsigned>(some.size()), 1, kThreadsPerBlock, 1,
                               1, 0, stream, &argument, nullptr),
          "copy tensors' memory on the GPU");
  }
}

}  // namespace tensorcall::transport::cuda
