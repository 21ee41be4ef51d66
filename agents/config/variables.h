// Environment variables, read as users type them. One that is blank counts as unset, and leaves its option as
// it is. One that is malformed is a UsageError.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tensorcall/options.h>

namespace tensorcall::agents::variables {

std::string text_of(const char* name);
bool is_set(const char* name);

void read(const char* name, std::string& option);
void read(const char* name, int& option);
void read(const char* name, PortRange& option);
void read(const char* name, std::vector<std::string>& option);
void read(const char* name, LogLevel& option);
void read(const char* name, bool& option);
void read(const char* name, std::optional<bool>& option);
void read(const char* name, Duration& option);
std::optional<Duration> timeout_in(const char* name);

}  // namespace tensorcall::agents::variables
