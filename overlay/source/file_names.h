#pragma once

// The names that loaders look for in a model folder.

#include <string>
#include <string_view>
#include <vector>

namespace graftfs {

inline constexpr std::string_view kGgufEnding = ".gguf";
inline constexpr std::string_view kShardEnding = ".safetensors";
inline constexpr std::string_view kIndexEnding = ".safetensors.index.json";
inline constexpr std::string_view kAdapterStem = "adapter_model";
inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
inline constexpr std::string_view kMlxAdapterFile = "adapters.safetensors";
inline constexpr std::string_view kAdapterWeightFiles[] = {"adapter_model.safetensors",
                                                           kMlxAdapterFile, "adapter_model.bin"};
inline constexpr std::string_view kSentenceModulesFile = "modules.json";
inline constexpr std::string_view kManifestFile = "graftfs-manifest.json";
inline constexpr std::string_view kInspectionFolder = ".graftfs";

class Folder;

// Lists the top-level files with this ending. Skips dot files, which are macOS's shadow files.
std::vector<std::string> top_level_files(const Folder& folder, std::string_view ending);

bool is_valid_stem(std::string_view stem);
std::string single_shard_name(std::string_view stem);
// `number` counts from 1.
std::string shard_name(std::string_view stem, size_t number, size_t total);
std::string index_name(std::string_view stem);
// For a name such as m-00002-of-00003.gguf, those of all parts, in order. For any other, itself.
std::vector<std::string> parts_of_split(const std::string& name);
// NAME.npy, with whatever a file name cannot hold percent-encoded.
std::string npy_name(std::string_view tensor);

// The file itself if it lies at the top, or else the top folder that holds it, with its slash.
std::string top_entry(const std::string& path);

// Whether a part of the path is the name that a mount keeps for itself.
bool is_reserved_path(std::string_view path);
// Whether it is named as one of several files that hold a model, as in model-00001-of-00002.bin.
bool is_shard_name(std::string_view name);
// Whether it is named as safetensors, rsync and the like name a file until it is written.
bool is_temporary_name(std::string_view name);
bool has_torch_ending(std::string_view path);
// Whether it has the ending of a format that graftfs reads.
bool has_source_ending(std::string_view path);
bool has_weights_extension(std::string_view path);
// Whether the file holds or describes the source's weights, so that a loader might take it in
// place of a changed view's.
bool stands_for_weights(std::string_view path);
// Whether it has the weights of a further part of the model, in a subfolder.
bool holds_weights_of_a_part(std::string_view path);
// Whether it is named as the weights of a finished model are, which are read in preference to a
// training checkpoint beside them. The safetensors of DCP's ranks match too.
bool is_usual_weights(std::string_view name);
// Whether it is a file in which a trainer names its last save.
bool names_latest_save(std::string_view name);
// Whether a trainer needs it to go on, at any depth.
bool is_training_state(std::string_view path);
// Whether it tells how these very weights were made: a trainer's state, or the model card.
bool describes_training(std::string_view path);

}  // namespace graftfs
