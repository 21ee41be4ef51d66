#include <array>
#include <charconv>

#include "core/strided.h"
#include "serde/pickle_writer.h"
#include "serde/tensor_zip.h"
#include "serde/ties.h"
#include "serde/torch_names.h"
#include "serde/zip_writer.h"

namespace tensorcall::serde {
namespace {

using detail::TensorBody;

// torch.load(weights_only=True) takes no later protocol.
constexpr std::uint8_t kTorchProtocol = 2;

// The path of a tensor's record. It ends in the key by which data.pkl refers to it.
class RecordName {
 public:
  explicit RecordName(std::size_t number) {
    kFolder.copy(chars_.data(), kFolder.size());
    size_ = std::to_chars(chars_.data() + kFolder.size(), chars_.data() + chars_.size(), number).ptr -
            chars_.data();
  }

  std::string_view path() const noexcept { return {chars_.data(), size_}; }
  std::string_view key() const noexcept { return path().substr(kFolder.size()); }

 private:
  static constexpr std::string_view kFolder = "archive/data/";

  std::array<char, kFolder.size() + 20> chars_;
  std::size_t size_;
};

// Writes data.pkl. Names that every tensor repeats are written once, and then fetched from the memo.
class IndexWriter final : public PickleWriter {
 public:
  explicit IndexWriter(ByteVector& out) : PickleWriter(out, kTorchProtocol) {}

  const Ties& tensors() const noexcept { return tensors_; }

 private:
  // A memo key plus one, or zero before the first use. There are fewer than 256 names.
  using Memo = std::uint8_t;

  void write_tensor(const TensorBody& tensor) override {
    const std::string_view typed = storage_class(tensor.dtype);
    Memo& dtype_memo = dtypes_[static_cast<std::size_t>(tensor.dtype)];
    if (typed.empty()) {
      global(rebuild_v3_, "torch._utils", "_rebuild_tensor_v3");
    } else {
      global(rebuild_v2_, "torch._utils", "_rebuild_tensor_v2");
    }

    put(out(), Op::mark, Op::mark);
    once(storage_, [&] { write_text("storage"); });
    if (typed.empty()) {
      global(untyped_, "torch.storage", "UntypedStorage");
    } else {
      global(dtype_memo, "torch", typed);
    }
    write_text(RecordName(tensors_.add(tensor)).key());
    once(cpu_, [&] { write_text("cpu"); });
    write_integer(typed.empty() ? static_cast<std::int64_t>(tensor.nbytes) : tensor.numel);
    put(out(), Op::tuple, Op::binpersid);

    write_integer(0);  // the offset into the storage
    write_dims(tensor.shape);
    write_dims(tensor.layout == detail::Layout::scattered ? row_major(tensor.shape) : tensor.strides);
    put(out(), Op::newfalse);  // requires_grad
    global(ordered_dict_, "collections", "OrderedDict");
    put(out(), Op::empty_tuple, Op::reduce);  // no backward hooks
    if (typed.empty()) global(dtype_memo, "torch", to_string(tensor.dtype));
    put(out(), Op::tuple, Op::reduce);
  }

  static Shape row_major(const Shape& shape) {
    Shape strides = shape;
    std::int64_t stride = 1;
    for (std::size_t i = shape.size(); i-- != 0;) strides[i] = std::exchange(stride, stride * shape[i]);
    return strides;
  }

  void write_dims(const Shape& dims) {
    begin_tuple(dims.size());
    for (const std::int64_t each : dims) write_integer(each);
    end_tuple(dims.size());
  }

  template <class Write>
  void once(Memo& memo, Write write_in_full) {
    if (memo != 0) return put(out(), Op::binget, static_cast<std::uint8_t>(memo - 1));
    write_in_full();
    put(out(), Op::binput, memos_);
    memo = ++memos_;
  }

  void global(Memo& memo, std::string_view module, std::string_view name) {
    once(memo, [&] { write_global(module, name); });
  }

  Ties tensors_;
  std::uint8_t memos_ = 0;
  Memo rebuild_v2_ = 0, rebuild_v3_ = 0, untyped_ = 0, storage_ = 0, cpu_ = 0, ordered_dict_ = 0;
  std::array<Memo, detail::kDTypeCount> dtypes_{};
};

Buffer compact_copy(const TensorBody& tensor) {
  Buffer copy = Buffer::allocate(tensor.nbytes);
  core::Runs(tensor).gather(copy.data());
  return copy;
}

}  // namespace

void encode_tensor_zip(const Value& value, bool checksums, Frame& frame) {
  ByteVector index;
  IndexWriter writer(index);
  writer.dump(value);
  const Ties& tensors = writer.tensors();

  ZipWriter archive(checksums, tensors.size() + 3);
  archive.add_copy("archive/data.pkl", index);
  archive.add_copy("archive/byteorder", bytes_of("little"));
  if (tensors.size() != 0 && tensors[0].traits == detail::kTorch)
    archive.add_copy("archive/.tensorcall/kind", bytes_of("torch"));
  for (std::size_t i = 0; i != tensors.size(); ++i) {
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
