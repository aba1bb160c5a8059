#pragma once

// The registry of adapter formats, and the tests that tell an adapter from a model.

#include "overlay/model/checkpoint.h"

namespace graftfs {

struct AdapterFormat;

extern const AdapterFormat kMlxAdapter, kPeftAdapter, kKohyaAdapter, kDiffusersAdapter;

// Diffusers keeps an adapter's settings under this key of the file's metadata.
inline constexpr const char* kLoraSettingsKey = "lora_adapter_metadata";

// Returns the first format that recognises the source. Throws if none does.
const AdapterFormat& adapter_format_of(const Checkpoint& source);

// Returns the file that holds the folder's adapter. Throws if there is none, or if several could.
std::string find_adapter_file(const Folder& folder);

// An adapter's update is a product of such tensors.
bool is_adapter_factor(std::string_view name);

// Whether its file has the name that PEFT or mlx-lm gives an adapter.
bool is_named_as_adapter(const Checkpoint& model);

// Whether it is an adapter as its library saved it, and so gives its own scale.
bool is_configured_adapter(const Checkpoint& model);

// Whether the tensors are an adapter's, and not a model's.
bool holds_only_an_adapter(const Checkpoint& model);

}  // namespace graftfs
