#include "codec/gguf_value.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "base/error.h"

namespace graftfs {
namespace {

// Returns false if the value is not one of the type.
template <typename Number>
bool put_number(std::string& out, const Json& value) {
  if constexpr (std::is_floating_point_v<Number>) {
    if (!value.is_number() ||
        !(std::abs(value.get<double>()) <= std::numeric_limits<Number>::max()))
      return false;
  } else if (value.is_number_float()) {
    // Configs write some whole numbers as 4096.0.
    const double real = value.get<double>();
    return real == std::trunc(real) && std::abs(real) < 0x1p53 &&
           put_number<Number>(out, static_cast<int64_t>(real));
  } else if (!(value.is_number_unsigned()
                   ? std::in_range<Number>(value.get<uint64_t>())
                   : value.is_number() && std::in_range<Number>(value.get<int64_t>()))) {
    return false;
  }
  append_gguf_number(out, value.get<Number>());
  return true;
}

template <typename Number>
Number take_number(std::string_view& rest) {
  Number number{};
  std::memcpy(&number, rest.data(), sizeof number);
  rest.remove_prefix(sizeof number);
  return number;
}

struct GgufTypeFacts {
  std::string_view name;
  size_t width;
  bool (*put)(std::string& out, const Json& value);
  Json (*take)(std::string_view& rest);
};

template <typename Number>
constexpr GgufTypeFacts number_type(std::string_view name) {
  return {name, sizeof(Number), put_number<Number>,
          [](std::string_view& rest) { return Json(take_number<Number>(rest)); }};
}

// A float is printed with its shortest digits, so that 1e-5 does not show as 9.999999747378752e-06.
Json take_f32(std::string_view& rest) {
  return std::strtod(fmt::format("{}", take_number<float>(rest)).c_str(), nullptr);
}

// In the order of the enum.
constexpr auto kGgufTypes = std::to_array<GgufTypeFacts>({
    number_type<uint8_t>("u8"),
    number_type<int8_t>("i8"),
    number_type<uint16_t>("u16"),
    number_type<int16_t>("i16"),
    number_type<uint32_t>("u32"),
    number_type<int32_t>("i32"),
    {"f32", sizeof(float), put_number<float>, take_f32},
    {"bool", 1,
     [](std::string& out, const Json& value) {
       return value.is_boolean() && put_number<uint8_t>(out, value == true ? 1 : 0);
     },
     [](std::string_view& rest) { return Json(take_number<uint8_t>(rest) != 0); }},
    {"string", sizeof(uint64_t),
     [](std::string& out, const Json& value) {
       if (value.is_string()) append_gguf_string(out, value.get_ref<const std::string&>());
       return value.is_string();
     },
     [](std::string_view& rest) {
       const auto length = take_number<uint64_t>(rest);
       return Json(std::exchange(rest, rest.substr(length)).substr(0, length));
     }},
    {"array", 0, nullptr, nullptr},
    number_type<uint64_t>("u64"),
    number_type<int64_t>("i64"),
    number_type<double>("f64"),
});

const GgufTypeFacts& facts_of(GgufType type) { return kGgufTypes.at(static_cast<size_t>(type)); }

std::string encoded_elements(GgufType type, const Json& value) {
  std::string out;
  const auto put = [&](const Json& element) {
    if (!facts_of(type).put(out, element))
      fail("{:.60} is not a value of type {}",
           element.dump(-1, ' ', false, Json::error_handler_t::replace), facts_of(type).name);
  };
  if (value.is_array())
    std::ranges::for_each(value, put);
  else
    put(value);
  return out;
}

}  // namespace

std::string_view gguf_type_name(GgufType type) { return facts_of(type).name; }

size_t gguf_type_width(GgufType type) { return facts_of(type).width; }

GgufValue::GgufValue(GgufType type, std::optional<uint64_t> count, std::string elements)
    : type_(type), count_(count), elements_(std::make_shared<std::string>(std::move(elements))) {}

GgufValue::GgufValue(GgufType type, const Json& value)
    : GgufValue(type, value.is_array() ? std::optional<uint64_t>(value.size()) : std::nullopt,
                encoded_elements(type, value)) {}

Json GgufValue::json() const {
  std::string_view rest = *elements_;
  if (!count_) return facts_of(type_).take(rest);
  Json list = Json::array();
  while (!rest.empty()) list.push_back(facts_of(type_).take(rest));
  return list;
}

bool GgufValue::operator==(const GgufValue& other) const {
  return type_ == other.type_ && count_ == other.count_ &&
         (elements_ == other.elements_ || *elements_ == *other.elements_);
}

Json gguf_scalar(const GgufKeys& keys, std::string_view key) {
  const auto found = keys.find(key);
  return found == keys.end() || found->second.count() ? Json() : found->second.json();
}

void append_gguf_string(std::string& out, std::string_view text) {
  append_gguf_number<uint64_t>(out, text.size());
  out += text;
}

}  // namespace graftfs
