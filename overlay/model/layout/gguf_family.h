#pragma once

// What the architecture table says of GGUF, in architectures/gguf.json. A model_type's entry is a
// JSON merge patch, over the entry `*` and those that it is `like`.
//
//   architecture           llama.cpp's name for it.
//   defaults, derived      Settings that a config may leave out, and those that follow from others.
//   assumes                The values that a setting may have, since llama.cpp does not read it.
//   u32, i32, f32, ...     Keys of that type, each with an expression over the settings.
//   rope                   The types of RoPE that it may have, each with a further patch.
//   period                 The key that says which layers have full attention: every so many.
//                          `from` is the setting that a config without `layer_types` has for it.
//   tensors, layer, mtp    By module: "NAME TRANSFORM..." for each tensor that it becomes.
//   biases                 The new names that may have one.
//
// The other facts are about one family each, and are explained where they are read.

#include <optional>
#include <string>

#include "codec/gguf_value.h"

namespace graftfs {

// The types that keys are listed under.
inline constexpr std::array kListedGgufTypes{GgufType::U32, GgufType::I32, GgufType::F32,
                                             GgufType::Bool, GgufType::String};

// Throws for a family that graftfs cannot convert.
Json gguf_family(std::string_view model_type);
// By llama.cpp's name. Empty for one that the table lacks.
Json gguf_family_called(std::string_view architecture);

// The type that llama.cpp reads a key as, if the table lists it. `key` lacks the architecture.
std::optional<GgufType> listed_gguf_type(std::string_view key);

}  // namespace graftfs
