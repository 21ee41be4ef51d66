// The opcodes of Python's pickle, protocols 2 to 5, that plain data needs. The names are pickle.py's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorcall::serde {

enum class Op : std::uint8_t {
  proto = 0x80,
  frame = 0x95,
  stop = '.',
  mark = '(',

  none = 'N',
  newtrue = 0x88,
  newfalse = 0x89,
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  long1 = 0x8a,
  long4 = 0x8b,
  binfloat = 'G',
  short_binunicode = 0x8c,
  binunicode = 'X',
  binunicode8 = 0x8d,
  short_binbytes = 'C',
  binbytes = 'B',
  binbytes8 = 0x8e,
  bytearray8 = 0x96,

  empty_tuple = ')',
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  tuple = 't',
  empty_list = ']',
  append = 'a',
  appends = 'e',
  empty_dict = '}',
  setitem = 's',
  setitems = 'u',
  empty_set = 0x8f,
  additems = 0x90,
  frozenset = 0x91,

  binput = 'q',
  long_binput = 'r',
  memoize = 0x94,
  binget = 'h',
  long_binget = 'j',

  global = 'c',
  stack_global = 0x93,
  reduce = 'R',
  build = 'b',
  binpersid = 'Q',
};

// Writing, comparing and destroying a Value recurse, so no limit may allow deeper nesting than this.
inline constexpr std::uint32_t kMaxDepth = 1000;

// From this many bytes on, a string that occurs twice is written once. The receiver's limits still count it
// each time.
inline constexpr std::uint32_t kLongText = 256;

// NumPy's limit. It bounds what a tensor's description may allocate.
inline constexpr std::uint32_t kMaxRank = 64;

// How many items one APPENDS or SETITEMS adds at most, when we write it. With Python's 1,000, the
// reader's stack would take fresh pages for every message.
inline constexpr std::size_t kPickleBatch = 64;

}  // namespace tensorcall::serde
