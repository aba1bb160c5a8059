#pragma once

#include <optional>
#include <string>

#include "base/json.h"

namespace graftfs {

// llama.cpp's name for the way in which a byte-level tokenizer.json cuts text into words, if it
// has one that graftfs knows.
std::optional<std::string_view> pre_tokenizer_name(const nlohmann::json& structure);
// The same for vocab.json and merges.txt, where only the class in tokenizer_config.json tells.
std::optional<std::string_view> pre_tokenizer_of_class(const Json& config);

}  // namespace graftfs
