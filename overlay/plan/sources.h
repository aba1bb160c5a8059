#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "overlay/diagnostic.h"
#include "overlay/format/format.h"
#include "overlay/format/ranks.h"
#include "overlay/plan/resolutions.h"
#include "overlay/recipe/node.h"
#include "overlay/source/folder.h"
#include "overlay/source/local/local_file.h"
#include "overlay/source/pins.h"

namespace graftfs {

class Hub;

struct SourceOptions {
  std::shared_ptr<CacheStore> cache;
  unsigned threads = 1;
  // False for commands that read no tensor data: files are then not held open, and pins are checked
  // by size alone.
  bool reads_data = true;
  // The mount point or export folder, canonical. No input may lie in it.
  Path destination;
  // The cache's canonical path. It must not lie in an input, since sources are never written.
  Path cache_folder;
  // Leaves out non-weight links that lead out of their source, for mounts that others can read.
  bool confine_links = false;
  bool offline = false;  // The Hub is not asked, whatever the environment says.
  std::shared_ptr<Journal> journal = std::make_shared<Journal>();
  // If set, it sees each folder before anything is read from it.
  std::function<void(Folder&)> on_open = {};
  std::vector<Path> thin_chain = {};  // The records of the thin folders that are being opened.
};

// Where relative paths start. Those of a mergekit config may also start at the working folder, as
// they do in mergekit; one that leads to a different model from each is refused.
struct Bases {
  Journal* journal;
  Path own;
  WordScope words;
  std::optional<Path> working = {};
};

// Expands a path of the recipe, and makes it absolute.
Path resolve_path(const Node& where, std::string_view text, const Bases& bases);

// Returns the file that a source names, if it is a local YAML or JSON file of no thin folder.
std::optional<Path> find_yaml_source(const Node& source, const Bases& bases);

// Returns the absolute path that a word of a recipe names, if a file or folder is there.
std::optional<Path> existing_path(const Node& word, const Path& base);

// Opens each source of a plan once.
class Sources {
 public:
  explicit Sources(SourceOptions options) : options_(std::move(options)) {}

  const SourceOptions& options() const { return options_; }

  // This affects only the sources that are opened from now on.
  void read_only_headers() { options_.reads_data = false; }

  // Opens a source in short form, or in long form with its pins checked. It does not take `view:`.
  // Unless only its other files are wanted, it reports a source that is one rank's part of a model.
  // Also returns its absolute path, or its URL at one commit.
  std::pair<ModelSource, std::string> open(const Node& source, const Bases& bases,
                                           Diagnostics& diagnostics, bool wants_weights);

  // Counts what another plan has opened among this one's.
  void adopt(const std::vector<FolderPtr>& folders, const std::vector<Path>& inputs);

  // Reads a small file that the recipe names, and counts it among the inputs.
  std::string read_input(const Node& where, const Path& path);

  // Records an input. Throws if it lies in the destination, or holds the cache.
  void add_input(const Node& where, const Path& canonical);

  // Canonical paths of the local folders and files opened so far.
  const std::vector<Path>& inputs() const { return inputs_; }

  // Every folder opened so far, in order.
  const std::vector<FolderPtr>& folders() const { return folders_; }

 private:
  struct Opened {
    FolderPtr folder;
    SourcePlace place;
    std::string location;
  };

  LocalFileOptions file_options() const {
    return {options_.reads_data, options_.cache, options_.journal};
  }
  Opened open_location(const Node& location, const std::string& text, const Bases& bases,
                       Diagnostics& diagnostics);
  Opened open_hub(const Node& where, const std::string& text, const std::string& lead_in);
  FolderPtr with_pins(const FolderPtr& folder, const Node& pins, const Bases& bases);

  SourceOptions options_;
  std::map<std::string, FolderPtr> by_location_;
  std::map<std::pair<const Folder*, std::string>, std::pair<FolderPtr, Pins>> by_pins_;
  std::shared_ptr<Hub> hub_;  // Made when a source first needs it.
  std::vector<FolderPtr> folders_;
  std::vector<Path> inputs_;
};

}  // namespace graftfs
