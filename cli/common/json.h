// The JSON in which the commands hold what they learn.
#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include <tensorcall/value.h>

namespace tensorcall::cli {

using Json = nlohmann::ordered_json;

// Of plain data. Keys that are numbers become text.
Json json_of(const Value& value);

// On one line, even if some text in it is not UTF-8.
std::string line_of(const Json& json);

}  // namespace tensorcall::cli
