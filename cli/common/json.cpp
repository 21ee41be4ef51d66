#include "cli/common/json.h"

#include <tensorcall/convert.h>

namespace tensorcall::cli {

Json json_of(const Value& value) {
  switch (value.kind()) {
    case Value::Kind::boolean:
      return value.as<bool>();
    case Value::Kind::integer:
      return value.as<std::int64_t>();
    case Value::Kind::real:
      return value.as<double>();
    case Value::Kind::text:
      return value.text();
    case Value::Kind::list: {
      Json items = Json::array();
      for (const Value& item : value.items()) items.push_back(json_of(item));
      return items;
    }
    case Value::Kind::dict: {
      Json entries = Json::object();
      for (const auto& [key, item] : value.entries())
        entries[key.kind() == Value::Kind::text ? std::string(key.text()) : json_of(key).dump()] =
            json_of(item);
      return entries;
    }
    default:
      return nullptr;
  }
}

std::string line_of(const Json& json) { return json.dump(-1, ' ', true, Json::error_handler_t::replace); }

}  // namespace tensorcall::cli
