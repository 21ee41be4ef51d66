// The JSON in which the commands hold what they learn.
#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include <tensorcall/value.h>

namespace tensorcall::cli {

using Json = nlohmann::ordered_json;

// Keys become text, a tensor becomes nested lists, and bytes become a list of numbers. Throws
// SerializationError for what JSON cannot hold.
Json json_of(const Value& value);
Value value_of(const Json& json);

// On one line, even if some text in it is not UTF-8.
std::string line_of(const Json& json);

}  // namespace tensorcall::cli
