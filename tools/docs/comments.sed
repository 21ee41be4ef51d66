# Shows Doxygen a header without its private parts, and with its plain comments as documentation.
/^namespace detail \{/,/^\}  \/\/ namespace detail/s/.*//
s|// NOLINT.*||
# Doxygen takes a line that is indented by four spaces for code.
s|^//   |//     |
# A comment on a line of its own describes what follows it, and any other comment describes its own line.
s|^( *)//|\1///|
s|([;,]  +)//|\1///<|
1s|^///|/// @file\n///|
