#include "serde/torch/data_pkl_writer.h"

#include <utility>

#include "serde/torch/names.h"

namespace tensorcall::serde {
namespace {

Shape row_major(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (std::size_t i = shape.size(); i-- != 0;) strides[i] = std::exchange(stride, stride * shape[i]);
  return strides;
}

}  // namespace

void TorchWriter::write_fetch(std::uint32_t key) {
  if (std::in_range<std::uint8_t>(key)) return put(out(), Op::binget, static_cast<std::uint8_t>(key));
  put(out(), Op::long_binget, key);
}

template <class Write>
void TorchWriter::once(Memo& memo, Write write_in_full) {
  if (memo != 0) [[likely]]
    return write_fetch(memo - 1);
  write_in_full();
  const std::uint32_t key = new_key();
  memo = key + 1;
  if (std::in_range<std::uint8_t>(key)) return put(out(), Op::binput, static_cast<std::uint8_t>(key));
  put(out(), Op::long_binput, key);
}

void TorchWriter::global(Memo& memo, std::string_view module, std::string_view name) {
  once(memo, [&] { write_global(module, name); });
}

// Flattened, because a message runs this for every tensor of a state dict.
[[gnu::flatten]] void TorchWriter::write_tensor(const detail::TensorBody& tensor) {
  const Place place{.record = tensors_.add(tensor),
                    .record_bytes = tensor.nbytes,
                    .is_gathered = tensor.layout == detail::Layout::scattered};
  write_dense_function(tensor, place);
  put(out(), Op::mark);
  write_dense_arguments(tensor, place, 0, false);
  put(out(), Op::tuple, Op::reduce);
}

std::string_view TorchWriter::storage_of(const detail::TensorBody& tensor, const Place& place) noexcept {
  return place.is_untyped ? std::string_view() : storage_class(tensor.dtype);
}

void TorchWriter::write_dense_function(const detail::TensorBody& tensor, const Place& place) {
  if (storage_of(tensor, place).empty()) {
    global(rebuild_v3_, "torch._utils", "_rebuild_tensor_v3");
  } else {
    global(rebuild_v2_, "torch._utils", "_rebuild_tensor_v2");
  }
}

void TorchWriter::write_dense_arguments(const detail::TensorBody& tensor, const Place& place,
                                        std::uint8_t traits, bool is_negated) {
  const std::string_view typed = storage_of(tensor, place);
  write_view(tensor, place, typed);
  put(out(), (traits & detail::kRequiresGrad) != 0 ? Op::newtrue : Op::newfalse);
  write_no_hooks();
  if (typed.empty())
    global(dtypes_[static_cast<std::size_t>(tensor.dtype)], "torch", to_string(tensor.dtype));
  const bool is_conjugate = (traits & detail::kConjugate) != 0;
  if (!is_conjugate && !is_negated) return;
  put(out(), Op::empty_dict);
  for (const auto& [bit, is_set] : {std::pair("conj", is_conjugate), std::pair("neg", is_negated)}) {
    if (!is_set) continue;
    write_text(bit);
    put(out(), Op::newtrue, Op::setitem);
  }
}

void TorchWriter::write_view(const detail::TensorBody& tensor, const Place& place, std::string_view storage) {
  put(out(), Op::mark);
  once(storage_, [&] { write_text("storage"); });
  if (storage.empty()) {
    global(untyped_, "torch.storage", "UntypedStorage");
  } else {
    global(storage_classes_[static_cast<std::size_t>(tensor.dtype)], "torch", storage);
  }
  write_text(RecordName(place.record).key());
  once(cpu_, [&] { write_text("cpu"); });
  write_integer(
      static_cast<std::int64_t>(place.record_bytes / (storage.empty() ? 1 : element_size(tensor.dtype))));
  put(out(), Op::tuple, Op::binpersid);

  write_integer(place.offset);
  write_dims(tensor.shape);
  write_dims(place.is_gathered ? row_major(tensor.shape) : tensor.strides);
}

void TorchWriter::write_no_hooks() {
  global(ordered_dict_, "collections", "OrderedDict");
  put(out(), Op::empty_tuple, Op::reduce);
}

void TorchWriter::write_dims(const Shape& dims) {
  begin_tuple(dims.size());
  for (const std::int64_t each : dims) write_integer(each);
  end_tuple(dims.size());
}

}  // namespace tensorcall::serde
