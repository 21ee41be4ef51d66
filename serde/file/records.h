// Decides which record of a file holds the elements of each tensor.
//
// Tensors that have an element in common share a record, and so share memory again when they are loaded. Any
// other tensor has a record with only its own elements, however large the memory that it is a view of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include <tensorcall/tensor.h>

#include "serde/bytes/byte_io.h"
#include "serde/pickle/tensor_dedup.h"
#include "serde/torch/data_pkl_writer.h"

namespace tensorcall::serde::file {

struct Record {
  std::uint64_t size() const noexcept {
    return gathered != nullptr ? gathered->nbytes : padding + memory.size();
  }

  // Either the elements of this tensor, in row-major order,
  const detail::TensorBody* gathered = nullptr;
  // or so many zeros and then this memory.
  std::size_t padding = 0;
  ByteSpan memory;
  // Unless it is empty: for each `unit` bytes of the memory, whether a tensor has them. The rest is not the
  // file's to keep, and is written as zeros.
  std::vector<bool> used;
  std::size_t unit = 1;
};

// The tensors must outlive this.
class Records {
 public:
  // A tensor that is new here gets a record to itself, unless it equals another in address and layout.
  TorchWriter::Place place_of(const detail::TensorBody& tensor);
  // Once all have been placed. Returns whether any has moved. Throws SerializationError, and
  // std::system_error if it is interrupted.
  bool join_overlapping();

  std::span<const Record> all() const noexcept { return records_; }

 private:
  // For views whose spans of memory form a chain, by ascending address. Returns whether they now share the
  // first one's record.
  bool join(std::span<const std::size_t> views, ByteSpan memory);
  void drop_unused();

  std::unordered_map<const detail::TensorBody*, std::size_t> numbers_;
  TensorDedup views_;
  // By a view's number.
  std::vector<TorchWriter::Place> places_;
  std::vector<Record> records_;
};

}  // namespace tensorcall::serde::file
