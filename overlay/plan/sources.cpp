#include "overlay/plan/sources.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/plan/recipe.h"
#include "overlay/plan/thin_record.h"
#include "overlay/source/file_names.h"
#include "overlay/source/local/local_folder.h"
#include "overlay/source/remote/hub.h"

namespace graftfs {
namespace {

// Whether the path is a file or a model's folder, and not some other folder of the same name.
bool may_be_meant(const Path& path) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(path, error);
  const auto is_of_model = [](const Path& file) {
    return has_source_ending(file.native()) || file.filename() == kConfigFile;
  };
  return error ? std::filesystem::is_regular_file(path, error)
               : std::any_of(begin(entries), end(entries), is_of_model);
}

Path choose_path(const Node& where, const std::string& text, const Path& own, const Path& other) {
  std::error_code ignored;
  if (!std::filesystem::exists(other, ignored) || std::filesystem::equivalent(own, other, ignored))
    return own;
  if (!may_be_meant(own))
    return std::filesystem::exists(own, ignored) && !may_be_meant(other) ? own : other;
  if (may_be_meant(other))
    where.refuse("{} could be {} or {}; give the whole path", text, own.lexically_normal().native(),
                 other.lexically_normal().native());
  return own;
}

Path from_bases(const Node& where, const std::string& text, const Bases& bases) {
  Path own = bases.own / text;
  if (!bases.working) return own;
  const Path other = *bases.working / text;
  return bases.journal->recall({"either", own.native(), other.native()},
                               [&] { return choose_path(where, text, own, other).string(); });
}

// Returns the canonical path, an errno, and whether anything is there, if only a broken link.
std::tuple<std::string, int, bool> locate(const Path& path) {
  std::error_code error, ignored;
  const Path real = std::filesystem::canonical(path, error);
  return {real, error.value(),
          !error || std::filesystem::exists(std::filesystem::symlink_status(path, ignored))};
}

// A folder that cannot be listed counts as empty.
std::vector<std::string> local_entries(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error))
    names.push_back(entry->path().filename());
  std::ranges::sort(names);
  return names;
}

// Cuts "#/ema" off the name of a source, unless a path has that whole name.
std::optional<std::string> take_mapping_pointer(std::string& text, const Bases& bases) {
  const size_t mark = text.find("#/");
  if (mark == text.npos || bases.journal->exists(bases.own / text)) return std::nullopt;
  std::string pointer = text.substr(mark + 1);
  text.resize(mark);
  return pointer;
}

Node node_of_pins(const Pins& pins) {
  Node all = Node::of_map({}, "");
  for (const auto& [name, pin] : pins) {
    Node one = Node::of_map({{"sha256", Node::of_text(to_hex(pin.sha256), "")}}, "");
    if (pin.size) one.add("size", Node::of_plain(std::to_string(*pin.size), ""));
    all.add(name, std::move(one));
  }
  return all;
}

}  // namespace

Path resolve_path(const Node& where, std::string_view text, const Bases& bases) {
  return bases.words.resolve(RecipeWord::Kind::OtherPath, std::string(text), [&] {
    return from_bases(where, local_path(where, text), bases).string();
  });
}

std::optional<Path> find_yaml_source(const Node& source, const Bases& bases) {
  if (!source.is_scalar() || bases.words.recall(RecipeWord::Kind::Source, source.text()) != nullptr)
    return std::nullopt;
  const std::string text = expand_variables(source, source.text());
  if (is_url(text)) return std::nullopt;
  const Path path = from_bases(source, text, bases);
  Journal& journal = *bases.journal;
  if (!has_recipe_ending(path) || !journal.exists(path) || journal.is_directory(path) ||
      find_thin_record(path, journal))
    return std::nullopt;
  return path;
}

std::optional<Path> existing_path(const Node& word, const Path& base) try {
  const std::string text = local_path(word, word.text());
  const Path path = base / text.substr(0, text.find("#/"));
  return std::filesystem::exists(path) ? std::optional(path) : std::nullopt;
} catch (const std::runtime_error&) {
  return std::nullopt;
}

std::pair<ModelSource, std::string> Sources::open(const Node& source, const Bases& bases,
                                                  Diagnostics& diagnostics, bool wants_weights) {
  if (source.is_map()) bind_keys(source, document_keys().source);
  if (const Node* dtype = source.find("dtype"))
    dtype->refuse("`dtype` goes with `base`; without one, use the step `cast`");
  const Node& location = source.is_map() ? source.at("path") : source;
  const Node* given = bases.words.recall(RecipeWord::Kind::Source, location.text());
  std::string text = given != nullptr ? given->text() : expand_variables(location, location.text());
  const std::optional<std::string> pointer = take_mapping_pointer(text, bases);
  Opened opened = open_location(location, text, bases, diagnostics);
  bases.words.record(RecipeWord::Kind::Source, location.text(), [&] {
    return location.with_text(pointer ? opened.location + '#' + *pointer : opened.location);
  });
  FolderPtr& folder = opened.folder;
  if (options_.on_open) options_.on_open(*folder);
  if (wants_weights) check_one_rank(*folder, opened.place, diagnostics);
  if (const Node* pins = source.find("pins")) folder = with_pins(folder, *pins, bases);
  return {{folder, pointer}, opened.location};
}

void Sources::adopt(const std::vector<FolderPtr>& folders, const std::vector<Path>& inputs) {
  folders_.insert(folders_.end(), folders.begin(), folders.end());
  inputs_.insert(inputs_.end(), inputs.begin(), inputs.end());
}

FolderPtr Sources::with_pins(const FolderPtr& folder, const Node& pins, const Bases& bases) {
  const std::string& text = pins.text();
  const size_t mark = text.find("#/");
  const Node* given = bases.words.recall(RecipeWord::Kind::Pins, text);
  const std::string name =
      given != nullptr ? given->at("file").text() : local_path(pins, text.substr(0, mark));
  const Path path = given != nullptr ? Path(name) : from_bases(pins, name, bases);
  const std::string pointer = mark == text.npos ? "" : text.substr(mark + 1);
  auto& pinned = by_pins_[{folder.get(), path.native() + "#" + pointer}];
  if (!pinned.first) {
    const std::string content =
        given != nullptr ? dump_json(given->at("pins").json()) : read_input(pins, path);
    pinned = with_place(pins.place(), [&] {
      const Pins listed = parse_pins(content, given != nullptr ? "" : pointer, name);
      const PinOptions options{options_.reads_data, options_.cache.get(), options_.threads,
                               *options_.journal};
      return std::pair(check_pins(folder, listed, name, options), listed);
    });
  }
  bases.words.record(RecipeWord::Kind::Pins, text, [&] {
    return Node::of_map(
        {{"file", pins.with_text(path.lexically_normal())}, {"pins", node_of_pins(pinned.second)}},
        "");
  });
  return pinned.first;
}

std::string Sources::read_input(const Node& where, const Path& path) {
  try {
    add_input(where, options_.journal->real_path(path));
    return options_.journal->read_file(path, kMaxJsonBytes);
  } catch (Error& error) {
    error.locate(where.place());
    throw;
  } catch (const std::exception& error) {
    where.refuse("{}", describe(error));
  }
}

Sources::Opened Sources::open_location(const Node& location, const std::string& text,
                                       const Bases& bases, Diagnostics& diagnostics) {
  if (is_url(text)) return open_hub(location, text, without_secrets(text));
  const Path path = from_bases(location, text, bases);
  const auto [real, error, is_there] =
      options_.journal->recall({"place", path.native()}, [&] { return locate(path); });
  if (!is_there && HubLocation::parse(text)) {
    std::error_code ignored;
    return open_hub(
        location, text,
        fmt::format("{}: no such folder in {}, and as a Hub model", text,
                    std::filesystem::weakly_canonical(bases.own / ".", ignored).native()));
  }
  if (error != 0)
    location.refuse("{}: {}", path.lexically_normal().native(),
                    std::generic_category().message(error));
  Journal& journal = *options_.journal;
  const bool is_file = !journal.is_directory(path);
  FolderPtr& folder = by_location_[real];
  if (!folder) {
    add_input(location, real);
    std::string label = Path(text).lexically_normal();
    if (label.size() > 1 && label.ends_with('/')) label.pop_back();
    folder = open_local_folder(
        path, label, {options_.destination, options_.confine_links, file_options()}, diagnostics);
    folders_.push_back(folder);
    if (is_file)
      for (const std::string& part : folder->names())
        add_input(location, journal.real_path(path.parent_path() / part));
  }
  // A snapshot of the Hub links each file to a blob, whose name says nothing.
  const bool is_blob = is_file && !has_source_ending(real);
  const auto list = [&journal](const Path& parent) {
    return journal.recall({"entries", parent.native()}, [&] { return local_entries(parent); });
  };
  return {folder,
          {is_blob ? path.lexically_normal() : Path(real), is_file, list},
          is_file ? journal.real_path(path.parent_path()) / path.filename() : Path(real)};
}

Sources::Opened Sources::open_hub(const Node& where, const std::string& text,
                                  const std::string& lead_in) {
  return with_place(fmt::format("{}: {}", where.place(), lead_in), [&] {
    const auto location = HubLocation::parse(text);
    if (!location) {
      fail(
          "this URL is not that of a model on the Hub; write hf://org/name[@revision][/subfolder] "
          "or https://huggingface.co/org/name, or download the files");
    }
    if (!hub_) hub_ = std::make_shared<Hub>(file_options(), options_.offline);
    FolderPtr folder = hub_->open(*location);
    if (std::ranges::find(folders_, folder) == folders_.end()) folders_.push_back(folder);
    const auto list = [this, location](const Path& parent) {
      HubLocation above = *location;
      above.subfolder = parent;
      return entries_under(*hub_->open(above), "");
    };
    return Opened{folder,
                  {location->subfolder, has_source_ending(location->subfolder), list},
                  folder->label()};
  });
}

void Sources::add_input(const Node& where, const Path& canonical) {
  if (!options_.destination.empty() && is_within(canonical, options_.destination)) {
    throw InputInDestination(
        fmt::format("{}: the input {} lies under the mount point or export folder {}",
                    where.place(), canonical.native(), options_.destination.native()));
  }
  if (!options_.cache_folder.empty() && is_within(options_.cache_folder, canonical)) {
    where.refuse("the cache {} lies inside the source {}, which is never written; use --cache",
                 options_.cache_folder.native(), canonical.native());
  }
  append_new(inputs_, canonical);
}

}  // namespace graftfs
