#pragma once

#include <map>

#include "base/json.h"

namespace graftfs {

// A language model's settings under one spelling, whichever version of transformers saved them:
// `text_config` is lifted, RoPE's are "rope.NAME" and "local_rope.NAME", and defaults are filled
// in.
class ModelSettings {
 public:
  // `family` is an entry of gguf_family.
  ModelSettings(const Json& config, const Json& family);

  // Null if it is not set.
  const Json& find(std::string_view name) const;
  // Reads "a | b * 2 | null", from left to right: the first choice whose settings are all there.
  // Throws if there is none.
  Json evaluate(std::string_view expression) const;
  // These throw unless the value is above zero.
  double number(std::string_view expression) const;
  uint64_t count(std::string_view expression) const;

 private:
  void add(std::string_view prefix, const Json& values);
  Json term(std::string_view word) const;
  Json evaluate_choice(std::string_view choice) const;

  std::map<std::string, Json, std::less<>> values_;
};

}  // namespace graftfs
