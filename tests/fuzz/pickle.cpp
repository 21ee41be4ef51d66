// The body of a message in pickle mode. An input is a count of buffers, their sizes, and then the stream.
#include "serde/pickle/message_body.h"
#include "tests/fuzz/support.h"

namespace tensorcall::fuzz {

std::vector<std::string> seeds() {
  using namespace std::string_literals;
  // What CPython writes and we do not: frames, a full memo, and the calls that protocol 2 needs.
  std::vector<std::string> inputs = {
      "\0\x80\x02"s + "c__builtin__\nset\nq\0]q\1K\1a\x85q\2Rq\3c__builtin__\nfrozenset\n]\x85R\x86."s,
      "\0\x80\x02"s +
          "c__builtin__\nbytearray\nc_codecs\nencode\nX\2\0\0\0\xc3\xa9X\6\0\0\0latin1\x86R\x85R\x85."s,
      "\0\x80\x04\x95\x1a\0\0\0\0\0\0\0\x8c\x08"s + "builtins\x94\x8c\5bytes\x94\x93\x94)R\x94\x85."};
  for (const std::vector<Value>& values : sample_messages()) {
    Frame frame;
    serde::encode_pickle(values, frame);
    std::string input = packed(static_cast<std::uint8_t>(frame.parts.size()));
    for (const Frame::Part& part : frame.parts)
      input += packed(static_cast<std::uint16_t>(part.buffer.size()));
    inputs.push_back(input.append(serde::chars_of(frame.head)));
  }
  return inputs;
}

void test_one(ByteSpan input) {
  detail::Values values;
  try {
    Cursor cursor(input);
    Frame frame;
    for (int count = cursor.read<std::uint8_t>() % 8; count != 0; --count)
      frame.parts.push_back({exact_buffer(cursor.read<std::uint16_t>() % 8192)});
    serde::decode_pickle(cursor.rest(), frame, kLimits, values);
  } catch (const Error&) {
    return;
  }
  require_sound(values);
}

}  // namespace tensorcall::fuzz
