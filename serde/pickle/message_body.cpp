#include "serde/pickle/message_body.h"

#include <algorithm>
#include <array>

#include <tensorcall/detail/value_access.h>

#include "core/device/device_parts.h"
#include "core/values/strided.h"
#include "serde/pickle/lone_tensor.h"
#include "serde/pickle/reader.h"
#include "serde/pickle/tensor_dedup.h"
#include "serde/pickle/tensor_descriptor.h"
#include "serde/pickle/writer.h"

namespace tensorcall::serde {
namespace {

using detail::TensorBody;

// Shorter byte strings cost less to copy than to move as a buffer of their own.
constexpr std::size_t kLargeBytes = 4096;

// A view with gaps is sent from where it lies if a compact copy would be large, and a part for each run
// would take no more than a few percent of that.
constexpr std::size_t kLargeView = std::size_t{1} << 20;
constexpr std::size_t kLongRun = 1024;

bool must_be_copied(const TensorBody& view) {
  const Buffer& memory = view.buffer;
  if (!memory.device().is_cpu()) return false;
  // A transport could take offered memory as a whole, gaps included.
  const bool offered = memory.storage() != nullptr && memory.storage()->offered();
  return view.nbytes < kLargeView || core::Runs(view).run_bytes() < kLongRun || offered;
}

void add_visible_elements(const TensorBody& tensor, Frame& frame) {
  const Buffer& memory = tensor.buffer;
  if (!memory.device().is_cpu()) {
    return frame.parts.push_back(
        {Buffer(tensor.data, tensor.nbytes, detail::make_ref<core::Ungathered>(tensor), memory.device())});
  }
  const core::Runs runs(tensor);
  if (must_be_copied(tensor))
    return runs.gather(frame.parts.emplace_back(Frame::Part{Buffer::allocate(tensor.nbytes)}).buffer.data());
  frame.parts.reserve(frame.parts.size() + tensor.nbytes / runs.run_bytes());
  bool continues = false;
  runs.for_each([&](const std::byte* run) {
    frame.parts.push_back(
        {memory.slice(run - memory.data(), runs.run_bytes()), std::exchange(continues, true)});
  });
}

class BodyWriter final : public PickleWriter {
 public:
  BodyWriter(Frame& frame, std::vector<Value>* references, const SizeLimits* size_limits)
      : PickleWriter(frame.head, kMessageProtocol, size_limits),
        frame_(frame),
        references_(references),
        size_limits_(size_limits) {}

  void write_message(std::span<const Value> values) {
    std::size_t count = 0;
    for (const Value& value : values) count += likely_tensor_count(value);
    tensors_.reserve(count);
    written_.reserve(count);
    frame_.parts.reserve(count);
    dump_tuple(values);
    if (!views_.empty()) add_views();
  }

 private:
  // One with gaps. Its part stays empty until the size of the whole message is known.
  struct View {
    std::size_t part;
    const TensorBody* tensor;
  };

  void add_buffer(const TensorBody& tensor) {
    if (tensor.layout != detail::Layout::scattered) return frame_.parts.push_back({tensor.buffer});
    views_.push_back({frame_.parts.size(), &tensor});
    frame_.parts.emplace_back();
  }

  void add_views() {
    GatheredSize size{frame_.head.size(), buffers_, frame_.size() - frame_.head.size()};
    for (const auto& [part, view] : views_) {
      size.view_bytes = saturating_add(size.view_bytes, view->nbytes);
      if (must_be_copied(*view)) size.copied_bytes = saturating_add(size.copied_bytes, view->nbytes);
    }
    require_room_to_gather(size, size_limits_);
    Frame::Parts parts = std::exchange(frame_.parts, {});
    auto view = views_.begin();
    for (std::size_t i = 0; i != parts.size(); ++i) {
      if (view != views_.end() && view->part == i) {
        add_visible_elements(*view++->tensor, frame_);
      } else {
        frame_.parts.push_back(std::move(parts[i]));
      }
    }
  }

  // Where a tensor was first written.
  struct Written {
    std::size_t buffer;
    std::size_t flags_at;
  };

  void write_tensor(const TensorBody& tensor) override {
    const std::size_t number = tensors_.add(tensor);
    if (number == written_.size()) {
      add_buffer(tensor);
      written_.push_back({buffers_, write_descriptor(tensor, buffers_)});
      ++buffers_;
    } else {
      const Written first = written_[number];
      const std::size_t flags_at = write_descriptor(tensor, first.buffer);
      for (const std::size_t at : {first.flags_at, flags_at}) out()[at] |= std::byte{descriptor::kTied};
    }
  }

  void prefetch(const TensorBody& tensor) const noexcept override {
    __builtin_prefetch(tensor.buffer.storage(), 1);
    tensors_.prefetch(tensor);
  }

  bool write_out_of_band(const Value& bytes) override {
    if (bytes.bytes().size() <= kLargeBytes) return false;
    frame_.parts.push_back({detail::ValueAccess::buffer(bytes)});
    write_descriptor(bytes, buffers_++);
    return true;
  }

  void write_reference(const Value& reference) override {
    if (references_ == nullptr) return PickleWriter::write_reference(reference);
    write_descriptor(descriptor::Listed(), references_->size());
    references_->push_back(reference);
  }

  // Returns where in the head its flags lie.
  template <class Described>
  std::size_t write_descriptor(const Described& described, std::size_t buffer) {
    std::array<std::byte, descriptor::max_size(kMaxRank)> room;
    const ByteSpan id(room.data(), descriptor::write(room.data(), described, buffer));
    write_bytes(id);
    put(out(), Op::binpersid);
    return out().size() - 1 - id.size();
  }

  Frame& frame_;
  std::vector<Value>* const references_;
  const SizeLimits* const size_limits_;
  std::vector<View> views_;
  std::size_t buffers_ = 0;
  TensorDedup tensors_;
  detail::SmallVector<Written, 8> written_;
};

class BodyReader final : public PickleReader {
 public:
  BodyReader(ByteSpan stream, Frame& frame, const Limits& limits, std::span<const Value> references)
      : PickleReader(stream, limits), frame_(frame), references_(references) {
    expect_tensors(frame.parts.size());
  }

 private:
  Value load_persistent_bytes(ByteSpan id) override { return descriptor::read(id, frame_, references_); }

  Frame& frame_;
  const std::span<const Value> references_;
};

// Buffers are not metadata, but what references make of them is, past a few times their size.
Limits with_room_for_buffers(Limits limits, const Frame& frame) {
  constexpr std::uint64_t kFreeRepeats = 16;
  const std::uint64_t room = kFreeRepeats * (frame.size() - frame.head.size());
  limits.max_metadata_bytes += std::min(room, ~limits.max_metadata_bytes);
  return limits;
}

}  // namespace

void encode_pickle(std::span<const Value> values, Frame& frame, std::vector<Value>* references,
                   const SizeLimits* size_limits) {
  if (!write_lone_tensor(values, frame)) BodyWriter(frame, references, size_limits).write_message(values);
}

void decode_pickle(ByteSpan stream, Frame& frame, const Limits& limits, detail::Values& values,
                   std::span<const Value> references) {
  if (read_lone_tensor(stream, frame, limits, values)) return;
  check_limit(stream.size(), limits.max_metadata_bytes, "max_metadata_bytes");
  check_limit(frame.parts.size(), limits.max_tensors, "max_tensors");
  BodyReader(stream, frame, with_room_for_buffers(limits, frame), references).load_tuple(values);
}

}  // namespace tensorcall::serde
