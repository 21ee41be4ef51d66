// Writes data.pkl as torch.save does: a pickle whose tensors refer to the other records of its archive.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <string_view>

#include "serde/pickle/tensor_dedup.h"
#include "serde/pickle/writer.h"

namespace tensorcall::serde {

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

// Names that every tensor repeats are written once, and then fetched from the memo.
class TorchWriter : public PickleWriter {
 public:
  // Where the elements of a tensor lie.
  struct Place {
    std::size_t record = 0;
    std::uint64_t record_bytes = 0;
    // In elements.
    std::int64_t offset = 0;
    // In row-major order, whatever the tensor's own strides.
    bool is_gathered = false;
    // The record has tensors of other dtypes too, and so no storage class.
    bool is_untyped = false;
  };

  explicit TorchWriter(ByteVector& out, const SizeLimits* size_limits = nullptr)
      : PickleWriter(out, kProtocol, size_limits) {}

  void reserve_tensors(std::size_t count) { tensors_.reserve(count); }
  // Each needs a record, named by its number. That of a scattered tensor holds its elements in row-major
  // order.
  const TensorDedup& tensors() const noexcept { return tensors_; }

 protected:
  void write_tensor(const detail::TensorBody& tensor) override;
  void prefetch(const detail::TensorBody& tensor) const noexcept override { tensors_.prefetch(tensor); }

  // The function that rebuilds a dense tensor, and its arguments. Of the traits, they have kRequiresGrad and
  // kConjugate.
  void write_dense_function(const detail::TensorBody& tensor, const Place& place);
  void write_dense_arguments(const detail::TensorBody& tensor, const Place& place, std::uint8_t traits,
                             bool is_negated);
  // The first arguments of every function that rebuilds a tensor: storage, offset, shape and strides. An
  // empty class means an untyped storage.
  void write_view(const detail::TensorBody& tensor, const Place& place, std::string_view storage);
  // Empty if the storage is untyped.
  static std::string_view storage_of(const detail::TensorBody& tensor, const Place& place) noexcept;
  void write_no_hooks();

  // Keys must be used in the order in which this gives them.
  std::uint32_t new_key() noexcept { return keys_++; }
  void write_fetch(std::uint32_t key);

 private:
  // torch.load(weights_only=True) takes no later one.
  static constexpr std::uint8_t kProtocol = 2;

  // A memo key plus one, or zero before the first use.
  using Memo = std::uint32_t;

  void write_dims(const Shape& dims);
  template <class Write>
  void once(Memo& memo, Write write_in_full);
  void global(Memo& memo, std::string_view module, std::string_view name);

  TensorDedup tensors_;
  std::uint32_t keys_ = 0;
  Memo rebuild_v2_ = 0, rebuild_v3_ = 0, untyped_ = 0, storage_ = 0, cpu_ = 0, ordered_dict_ = 0;
  std::array<Memo, detail::kDTypeCount> storage_classes_{}, dtypes_{};
};

}  // namespace tensorcall::serde
