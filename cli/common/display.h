// Figures and tables, for people to read.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace tensorcall::cli {

// To three digits, such as "1.20 MB" and "35.0 us".
std::string in_bytes(double bytes);
std::string in_time(double seconds);

// On one line, with an escape for each control character, which a terminal would obey.
std::string printable(std::string_view text);

using Row = std::vector<std::string>;

// Printable, in columns. A row's last cell widens no column, so a short row may end in a sentence.
std::string table_of(const std::vector<Row>& rows);

}  // namespace tensorcall::cli
