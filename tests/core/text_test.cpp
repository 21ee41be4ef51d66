#include "core/trace/text.h"

#include <gtest/gtest.h>

#include "core/trace/logger.h"

namespace tensorcall::core {
namespace {

using namespace std::string_literals;

TEST(Text, EscapesWhatCouldActOnATerminalAndNothingElse) {
  EXPECT_EQ(escaped("añ€😀 \\ {}\n\t"), "añ€😀 \\ {}\n\t");
  const std::string odd = "a\0\x1b[2J\r\x7f \xc2\x9b \xe2\x80\xa8 \xed\xb2\x80 \x9b \xc0\x9b \xe2\x82"s;
  EXPECT_EQ(escaped(odd), R"(a\x00\x1b[2J\x0d\x7f \u009b \u2028 \udc80 \x9b \xc0\x9b \xe2\x82)");
  EXPECT_EQ(escaped(escaped(odd)), escaped(odd));
}

TEST(Text, PutsANameOnOneLineAndCutsAHugeOneBetweenCharacters) {
  EXPECT_EQ(escaped_name("a\nb"), R"(a\x0ab)");
  EXPECT_EQ(escaped_name("€€€", 8), "€€... (9 bytes)");
}

TEST(Text, ALogEntryHasNoControlCharacterAndNoLineThatPassesForAnother) {
  std::string entry;
  Options options;
  options.log = [&](LogLevel /*level*/, std::string_view line) { entry = line; };
  Logger(options).log(LogLevel::error, "{} failed", "\x1b[31m\ntensorcall error"s);
  EXPECT_EQ(entry, "\\x1b[31m\n  tensorcall error failed");
}

}  // namespace
}  // namespace tensorcall::core
