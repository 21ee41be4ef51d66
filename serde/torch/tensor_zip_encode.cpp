#include "core/values/strided.h"
#include "serde/pickle/prefetch.h"
#include "serde/pickle/tensor_dedup.h"
#include "serde/torch/data_pkl_writer.h"
#include "serde/torch/tensor_zip.h"
#include "serde/zip/frame_writer.h"

namespace tensorcall::serde {
namespace {

using detail::TensorBody;

Buffer compact_copy(const TensorBody& tensor) {
  Buffer copy = Buffer::allocate(tensor.nbytes);
  core::Runs(tensor).gather(copy.data());
  return copy;
}

GatheredSize size_of(const TensorDedup& tensors) {
  GatheredSize size;
  for (std::size_t i = 0; i != tensors.size(); ++i) {
    std::uint64_t& sum = tensors[i].layout == detail::Layout::scattered ? size.view_bytes : size.dense_bytes;
    sum = saturating_add(sum, tensors[i].nbytes);
  }
  size.copied_bytes = size.view_bytes;
  return size;
}

}  // namespace

void encode_tensor_zip(const Value& value, bool checksums, Frame& frame, const SizeLimits* size_limits) {
  constexpr std::size_t kUsualBytesPerTensor = 96;
  const std::size_t count = likely_tensor_count(value);
  ByteVector pickle;
  pickle.reserve(count * kUsualBytesPerTensor);
  TorchWriter writer(pickle, size_limits);
  writer.reserve_tensors(count);
  writer.dump(value);
  const TensorDedup& tensors = writer.tensors();
  require_room_to_gather(size_of(tensors), size_limits);

  ZipWriter archive(checksums, tensors.size() + 3);
  archive.add_copy("archive/data.pkl", pickle);
  archive.add_copy("archive/byteorder", bytes_of("little"));
  if (tensors.size() != 0 && tensors[0].traits == detail::kTorch)
    archive.add_copy("archive/.tensorcall/kind", bytes_of("torch"));
  for (std::size_t i = 0; i != tensors.size(); ++i) {
    if (i + 2 * kPrefetchDistance < tensors.size()) {
      prefetch_description(tensors[i + 2 * kPrefetchDistance]);
      prefetch_elements(tensors[i + kPrefetchDistance]);
    }
    if (tensors[i].layout == detail::Layout::scattered) {
      archive.add(RecordName(i).path(), compact_copy(tensors[i]));
    } else {
      archive.add(RecordName(i).path(), tensors[i].buffer);
    }
  }
  archive.add_copy("archive/version", bytes_of("3\n"));
  archive.finish(frame);
}

}  // namespace tensorcall::serde
