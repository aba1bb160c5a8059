
#include <algorithm>

#include "base/text.h"
#include "codec/gguf.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/model/layout/family.h"

namespace graftfs {
namespace {

// Returns the type that llama.cpp expects, if any family lists `key`, which lacks the architecture.
std::optional<GgufType> listed_type(const Json& entries, std::string_view key) {
  for (const Json& facts : entries) {
    for (const GgufType type : kListedGgufTypes)
      if (value_at(facts, gguf_type_name(type)).contains(key)) return type;
    if (const auto type = listed_type(value_at(facts, "rope"), key)) return type;
  }
  return std::nullopt;
}

// llama.cpp refuses a key of another type than it expects, and YAML does not tell 10000 from
// 10000.0.
GgufType type_of_new_key(std::string_view key, const Json& value, const GgufModel& gguf) {
  if (const std::string lead = gguf.own_key(""); key.starts_with(lead))
    if (const auto listed = listed_type(gguf_table(), key.substr(lead.size()))) return *listed;
  const Json values = value.is_array() ? value : Json::array({value});
  const auto any = [&](const auto& test) { return std::ranges::any_of(values, test); };
  if (values.empty() || any([](const Json& each) { return each.is_string(); }))
    return GgufType::String;
  if (values.front().is_boolean()) return GgufType::Bool;
  if (any([](const Json& each) { return each.is_number_float(); })) return GgufType::F32;
  const bool is_signed = value.is_array() || value < 0;
  if (any([&](const Json& each) {
        return each < INT32_MIN || each > (is_signed ? INT32_MAX : UINT32_MAX);
      }))
    return is_signed ? GgufType::I64 : GgufType::U64;
  return is_signed ? GgufType::I32 : GgufType::U32;
}

// A number or boolean that becomes a string keeps the spelling that the user typed.
Json as_typed(const Node& given, Json value) {
  if (given.is_scalar()) return given.text();
  if (given.is_list()) std::ranges::transform(given.items(), value, value.begin(), as_typed);
  return value;
}

void set_key(const std::string& key, const Node& given, const Json& value, GgufModel& gguf) {
  const auto old = gguf.keys.find(key);
  const bool is_new = old == gguf.keys.end();
  if (!is_new && old->second.count().has_value() != value.is_array())
    fail("it holds {}, and keeps its type", value.is_array() ? "one value" : "an array");
  const GgufType type = is_new ? type_of_new_key(key, value, gguf) : old->second.type();
  gguf.keys.insert_or_assign(
      key, GgufValue(type, type == GgufType::String ? as_typed(given, value) : value));
}

// llama.cpp only warns of an id that it cannot use, and takes another.
void check_token_id(const std::string& key, const Json& value, const GgufModel& gguf) {
  const auto tokens = gguf.keys.find("tokenizer.ggml.tokens");
  if (!key.starts_with("tokenizer.ggml.") || !key.ends_with("_token_id") ||
      tokens == gguf.keys.end())
    return;
  const uint64_t count = tokens->second.count().value_or(0);
  if (!value.is_number_integer() || value < 0 || value >= count)
    fail("it must be the id of one of the {}", count_of(count, "token"));
}

void check_rope_scaling(const std::string& key, const Json& value, const GgufModel& gguf) {
  if (key == gguf.own_key("rope.scaling.type") &&
      !(value.is_string() &&
        is_one_of(value.get<std::string>(), {"none", "linear", "yarn", "longrope"})))
    fail("llama.cpp knows none, linear, yarn and longrope");
}

bool is_named_like_phi3(const GgufModel& gguf) {
  const Json name = gguf_scalar(gguf.keys, "general.name");
  return name.is_string() && contains_any(lower_case(name.get<std::string>()), {"phi3", "phi-3"});
}

}  // namespace

void edit_gguf_keys(const Node& metadata, GgufModel& gguf, StepContext& context) {
  if (metadata.is_null()) return;
  const bool was_like_phi3 = is_named_like_phi3(gguf);
  for (const auto& [name, given] : metadata.entries()) {
    const std::string& key = name.text();
    if (key.empty() || key.size() > kMaxNameBytes || describes_gguf_file(key))
      name.refuse("metadata: a view cannot set a key called '{:.200}'", key);
    const Json value = resolve_value(given, context);
    if (value.is_object())
      given.refuse("metadata: {} has a map; write a key in full, as in general.name", key);
    if (value.is_null()) {
      if (gguf.keys.erase(key) == 0)
        context
            .report(code::kNoEffect, "there is no key '{}' to drop; the closest is '{}'", key,
                    closest_keys(key, gguf.keys, 1).at(0))
            .at(name.place());
      if (gguf.architecture().empty()) name.refuse("metadata: a model needs {}", key);
      continue;
    }
    with_place(fmt::format("{}: metadata: {}", given.place(), key), [&, &typed = given] {
      check_token_id(key, value, gguf);
      check_rope_scaling(key, value, gguf);
      set_key(key, typed, value, gguf);
      gguf_alignment(gguf.keys);
    });
  }
  if (is_named_like_phi3(gguf) != was_like_phi3)
    context.report(
        code::kSpecialToken,
        "this general.name changes how llama.cpp tokenizes: with phi3 or phi-3 in it, it "
        "needs Phi-3's special tokens and strips the spaces after them");
}

}  // namespace graftfs
