#pragma once

// The graftfs.json of a thin folder. docs/reference/formats.md has its format, which every later
// release must be able to read.

#include "overlay/plan/resolutions.h"
#include "overlay/source/folder.h"
#include "overlay/source/journal.h"

namespace graftfs {

inline constexpr std::string_view kThinRecordFile = "graftfs.json";
// No safetensors file at all, which keeps a loader from falling back on other files.
inline constexpr std::string_view kThinDecoyFile = "graftfs-no-weights.safetensors";

struct ThinEntry {
  std::string path;
  uint64_t size = 0;
  Digest digest{};  // Of a view's file, or the identity of a source.
  std::optional<Digest> sha256 = {};
};

struct ThinRecord {
  std::string version;  // Of the graftfs that wrote it.
  Node recipe;
  Node flag_steps;  // Those that follow the view's own, or null.
  std::string view;
  Meanings meanings;
  std::vector<ThinEntry> weights;
  std::vector<ThinEntry> files;    // Those in the folder. Small ones have their SHA-256.
  std::vector<ThinEntry> sources;  // Of the weights, and of the files without a SHA-256.
};

std::string thin_record_text(const ThinRecord& record);
// Errors start with `label`.
ThinRecord parse_thin_record(std::string_view text, const std::string& label);

// Whether the text is meant as a thin folder's record, even if it is damaged.
bool is_thin_record(std::string_view text);
// Whether the folder has such a record, with or without weights beside it.
bool holds_thin_record(Folder& folder);
// Whether a loader would take this file for the weights of the folder that it is in.
bool is_loaded_as_weights(std::string_view name);

// If `path` is a thin folder or its record, returns the record's path in the canonical folder. A
// folder into which weights have been saved is no longer thin.
std::optional<Path> find_thin_record(const Path& path, Journal& journal);

// How a record names a source file that has this path or URL.
std::string thin_source_name(const std::string& place);

}  // namespace graftfs
