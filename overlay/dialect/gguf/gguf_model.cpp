#include "overlay/dialect/gguf/gguf_model.h"

#include <algorithm>

#include "base/digest.h"
#include "base/text.h"
#include "codec/gguf.h"
#include "overlay/model/layout/family.h"

namespace graftfs {

std::string GgufModel::architecture() const {
  const Json name = gguf_scalar(keys, kGgufArchitectureKey);
  return name.is_string() ? name.get<std::string>() : "";
}

const Json& GgufModel::family() const {
  const Json name = architecture();
  for (const auto& [model_type, entry] : gguf_table().items())
    if (value_at(entry, "architecture") == name) return gguf_family(model_type);
  return gguf_family({});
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

uint64_t GgufModel::layers() const {
  return count("block_count") - std::min(count("block_count"), count(kMtpBlocksKey));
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

std::optional<NumberedName> block_of(std::string_view name) {
  return cut_at_number(name, [](std::string_view prefix) { return prefix == kBlockPrefix; });
}

bool is_mtp_block(const Tensors& tensors, uint64_t number) {
  return tensors.contains(fmt::format("{}.{}.nextn.eh_proj.weight", kBlockPrefix, number));
}

}  // namespace graftfs
