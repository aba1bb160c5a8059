#include "overlay/dialect/gguf/gguf_model.h"

#include <fmt/core.h>

#include "base/digest.h"
#include "base/text.h"

namespace graftfs {

std::string GgufModel::architecture() const {
  const Json name = gguf_scalar(keys, kGgufArchitectureKey);
  return name.is_string() ? name.get<std::string>() : "";
}

std::string GgufModel::own_key(std::string_view key) const {
  return fmt::format("{}.{}", architecture(), key);
}

uint64_t GgufModel::count(std::string_view key) const {
  const Json value = gguf_scalar(keys, own_key(key));
  return value.is_number_integer() && value > 0 ? value.get<uint64_t>() : 0;
}

void GgufModel::set_count(std::string_view key, uint64_t count) {
  keys.insert_or_assign(own_key(key), GgufValue(GgufType::U32, count));
}

Json GgufModel::summary() const {
  constexpr uint64_t kMostShown = 512;
  Json all = Json::object();
  // Adding to the object itself would search it each time.
  Json::object_t::Container& members = all.get_ref<Json::object_t&>();
  for (const auto& [key, value] : keys) {
    members.emplace_back(
        printable(key),
        value.count() <= kMostShown
            ? value.json()
            : Json(fmt::format("{} of {}, with the hash {:.16}", count_of(*value.count(), "value"),
                               gguf_type_name(value.type()),
                               to_hex(Hasher().update(bytes_of(*value.elements())).finish()))));
  }
  return all;
}

}  // namespace graftfs
