#include "overlay/plan/thin_record.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "overlay/format/format.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr int kThinFormat = 1;
constexpr std::string_view kThinKind = "graftfs thin folder";
// In the order of RecipeWord::Kind.
constexpr std::array<const char*, 7> kWordKeys{"source", "merge",   "pins", "path",
                                               "exists", "folders", "name"};

// A path need not be UTF-8.
Json json_of_text(const std::string& text) {
  if (is_utf8(text)) return text;
  return {{"$bytes", std::vector<uint8_t>(text.begin(), text.end())}};
}

// JSON cannot say that a number was spelled 1.10 or 0x10, but a step may take it as text.
Json json_of_node(const Node& node) {
  if (node.is_null()) return nullptr;
  if (node.is_scalar()) {
    const Json typed = node.json();
    if (typed.is_string()) return json_of_text(node.text());
    return typed.dump() == node.text() ? typed : Json{{"$plain", node.text()}};
  }
  Json value = node.is_list() ? Json::array() : Json::object();
  if (node.is_list()) {
    for (const Node& item : node.items()) value.push_back(json_of_node(item));
    return value;
  }
  for (const auto& [key, item] : node.entries()) {
    if (!is_utf8(key.text()) || is_one_of(key.text(), {"$plain", "$bytes"}))
      key.refuse("a thin folder cannot record the key '{}'", printable(key.text()));
    value[key.text()] = json_of_node(item);
  }
  return value;
}

Node node_of_json(const Json& value, const std::string& place) {
  if (value.is_null()) return Node().placed_at(Node::of_text("", place));
  if (value.is_string()) return Node::of_text(value, place);
  if (value.is_array()) {
    std::vector<Node> items;
    for (const Json& item : value) items.push_back(node_of_json(item, place));
    return Node::of_list(std::move(items), place);
  }
  if (!value.is_object()) return Node::of_plain(value.dump(), place);
  if (value.contains("$plain"))
    return Node::of_plain(node_of_json(value.at("$plain"), place).text(), place);
  if (value.contains("$bytes")) {
    std::string text;
    for (const Node& byte : node_of_json(value.at("$bytes"), place).items())
      text += static_cast<char>(byte.integer());
    return Node::of_text(std::move(text), place);
  }
  Node map = Node::of_map({}, place);
  for (const auto& item : value.items()) map.add(item.key(), node_of_json(item.value(), place));
  return map;
}

Json json_of_entries(const std::vector<ThinEntry>& entries, const char* digest_key) {
  Json list = Json::array();
  for (const ThinEntry& entry : entries) {
    list.push_back({{"path", json_of_text(entry.path)},
                    {"size", entry.size},
                    {digest_key, to_hex(entry.digest)}});
    if (entry.sha256) list.back()["sha256"] = to_hex(*entry.sha256);
  }
  return list;
}

Json json_of_meanings(const Meanings& meanings) {
  Json list = Json::array();
  for (const auto& [word, meaning] : meanings) {
    Json item{{kWordKeys.at(static_cast<size_t>(word.kind)), json_of_text(word.text)}};
    if (!word.config.empty()) item["in"] = json_of_text(word.config);
    if (!word.view.empty()) item["view"] = json_of_text(word.view);
    item["is"] = json_of_node(meaning);
    list.push_back(std::move(item));
  }
  return list;
}

Digest digest_of_node(const Node& hex) {
  const std::optional<Digest> digest = parse_digest(hex.text());
  if (!digest) hex.refuse("expected 64 hex digits but found '{:.80}'", hex.text());
  return *digest;
}

std::vector<ThinEntry> parse_entries(const Node& list, const char* digest_key, bool is_in_folder) {
  std::vector<ThinEntry> entries;
  std::set<std::string> paths;
  for (const Node& item : list.items()) {
    const std::string& path = item.at("path").text();
    if (is_in_folder && (!is_plain_relative_path(path) || !paths.insert(path).second))
      item.refuse("'{:.200}' is no file name, or is listed twice", printable(path));
    entries.push_back({path, static_cast<uint64_t>(item.at("size").integer()),
                       digest_of_node(item.at(digest_key))});
    if (const Node* sha256 = item.find("sha256")) entries.back().sha256 = digest_of_node(*sha256);
  }
  return entries;
}

Meanings parse_meanings(const Node& list) {
  Meanings meanings;
  for (const Node& item : list.items()) {
    const auto text_or_none = [&](const char* key) {
      return item.find(key) != nullptr ? item.at(key).text() : "";
    };
    for (size_t kind = 0; kind < kWordKeys.size(); ++kind)
      if (const Node* text = item.find(kWordKeys.at(kind)))
        meanings.emplace(RecipeWord{static_cast<RecipeWord::Kind>(kind), text->text(),
                                    text_or_none("in"), text_or_none("view")},
                         item.at("is"));
  }
  return meanings;
}

// Empty if there is none.
std::string look_for_thin_record(const Path& path) {
  namespace stdfs = std::filesystem;
  std::error_code ignored;
  const bool is_named = path.filename() == kThinRecordFile && !stdfs::is_directory(path, ignored);
  const Path record = is_named ? path : path / kThinRecordFile;
  if (!stdfs::is_regular_file(record, ignored)) return {};
  std::string weights, adapter;
  bool may_be_model = false;
  for (const Path& entry : stdfs::directory_iterator(record.parent_path(), ignored)) {
    const std::string name = entry.filename();
    if (is_loaded_as_weights(name))
      (std::ranges::count(kAdapterWeightFiles, name) > 0 ? adapter : weights) = name;
    may_be_model |=
        stdfs::is_directory(entry, ignored) ||
        (has_source_ending(name) && !describes_training(name) && name != kThinDecoyFile);
  }
  if (!is_named && !weights.empty()) return {};
  const std::string label = record.lexically_normal();
  if (!is_thin_record(read_file(record, kMaxJsonBytes))) {
    if (is_named || may_be_model) return {};
    fail("{}: it is damaged or is not the record of a thin folder, and no weights lie beside it",
         label);
  }
  if (!weights.empty())
    fail("{}: its folder now has weights of its own, in {}; name the folder to use those", label,
         weights);
  if (!adapter.empty())
    fail(
        "{}: an adapter has been saved into this thin folder; move {} and its config to a folder "
        "of "
        "their own, and merge that with --lora",
        label, adapter);
  return stdfs::canonical(record.parent_path()) / kThinRecordFile;
}

}  // namespace

std::string thin_record_text(const ThinRecord& record) {
  std::string text = dump_json({{"kind", kThinKind},
                                {"format", kThinFormat},
                                {"version", record.version},
                                {"recipe", json_of_node(record.recipe)},
                                {"flag_steps", json_of_node(record.flag_steps)},
                                {"view", json_of_text(record.view)},
                                {"resolved", json_of_meanings(record.meanings)},
                                {"weights", json_of_entries(record.weights, "digest")},
                                {"files", json_of_entries(record.files, "digest")},
                                {"sources", json_of_entries(record.sources, "identity")}});
  if (text.size() > kMaxJsonBytes)
    fail("{} would be over the limit of {}", kThinRecordFile, human_size(kMaxJsonBytes));
  return text;
}

ThinRecord parse_thin_record(std::string_view text, const std::string& label) {
  const Json json = parse_json(text, label);
  const Json& format = value_at(json, "format");
  if (format.is_number_integer() && format > kThinFormat)
    fail("{}: it has format {}, and graftfs {} reads only format {}; upgrade graftfs", label,
         format.dump(), GRAFTFS_VERSION, kThinFormat);
  if (format != kThinFormat) fail("{}: its `format` is missing or unknown", label);
  const Node root = node_of_json(json, label);
  return {.version = root.at("version").text(),
          .recipe = root.at("recipe"),
          .flag_steps = root.find("flag_steps") != nullptr ? root.at("flag_steps") : Node(),
          .view = root.at("view").text(),
          .meanings = parse_meanings(root.at("resolved")),
          .weights = parse_entries(root.at("weights"), "digest", true),
          .files = parse_entries(root.at("files"), "digest", true),
          .sources = parse_entries(root.at("sources"), "identity", false)};
}

bool is_thin_record(std::string_view text) {
  return contains(text, fmt::format("\"{}\"", kThinKind));
}

bool holds_thin_record(Folder& folder) try {
  const std::string name(kThinRecordFile);
  return std::ranges::binary_search(folder.names(), name) &&
         is_thin_record(first_bytes(*folder.open(name), kMaxJsonBytes));
} catch (const OutOfDescriptors&) {
  throw;
} catch (const Error&) {
  return false;  // It is an error only for a view that shows the file.
}

bool is_loaded_as_weights(std::string_view name) {
  return has_source_ending(name) && !name.starts_with('.') && !contains(name, "/") &&
         name != kThinDecoyFile && stands_for_weights(name);
}

std::optional<Path> find_thin_record(const Path& path, Journal& journal) {
  const std::string record = journal.recall(
      {"thin", path.native()}, [&] { return look_for_thin_record(path); },
      Journal::Holds::UntilReload);
  return record.empty() ? std::nullopt : std::optional<Path>(record);
}

// The file's own name stays, since a link in a snapshot of the Hub leads to a blob.
std::string thin_source_name(const std::string& place) {
  if (is_url(place)) return place;
  std::error_code error;
  const Path folder = std::filesystem::canonical(Path(place).parent_path(), error);
  return error ? place : (folder / Path(place).filename()).native();
}

}  // namespace graftfs
