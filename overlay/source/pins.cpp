#include "overlay/source/pins.h"

#include <re2/re2.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "overlay/source/file_hash.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

void add_pin(Pins& pins, const std::string& name, const Pin& pin, const std::string& where) {
  if (name.size() >= PATH_MAX) fail("{}: a pinned file name is too long", where);
  const auto [known, added] = pins.emplace(std::filesystem::path(name).lexically_normal(), pin);
  if (!added && known->second.sha256 != pin.sha256) {
    fail("{}: '{}' is pinned twice, with different hashes", where, printable(known->first));
  }
}

// sha256sum starts a line with a backslash when it has escaped the name.
std::string unescape_summed_name(std::string_view name) {
  std::string plain;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] != '\\' || i + 1 == name.size()) {
      plain += name[i];
      continue;
    }
    const char escaped = name[++i];
    plain += escaped == 'n' ? '\n' : escaped == 'r' ? '\r' : escaped;
  }
  return plain;
}

Pins parse_sum_lines(std::string_view text, const std::string& where) {
  static const RE2 blank(R"(\s*(?:#.*)?)", RE2::Latin1);
  static const RE2 usual(R"(\s*(\\?)([[:xdigit:]]{64})[ \t]+\*?(.*\S)\s*)", RE2::Latin1);
  static const RE2 tagged(R"(\s*(\\?)SHA2?-?256 ?\((.+)\) ?= ([[:xdigit:]]{64})\s*)", RE2::Latin1);
  Pins pins;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string line(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (RE2::FullMatch(line, blank)) continue;
    std::string escape, hex, name;
    const bool matched = RE2::FullMatch(line, usual, &escape, &hex, &name) ||
                         RE2::FullMatch(line, tagged, &escape, &name, &hex);
    const auto sha256 = matched ? parse_digest(hex) : std::nullopt;
    const std::string place = fmt::format("{}:{}", where, number);
    if (!sha256) fail("{}: expected 64 hex digits and a file name, as sha256sum writes", place);
    add_pin(pins, escape.empty() ? name : unescape_summed_name(name), {*sha256}, place);
  }
  return pins;
}

Pin parse_json_pin(const std::string& name, const Json& record, const std::string& where) {
  const Json* hex = record.is_object() ? find_path(record, "sha256") : &record;
  const auto sha256 =
      hex != nullptr && hex->is_string() ? parse_digest(hex->get<std::string>()) : std::nullopt;
  if (!sha256) {
    fail("{}: '{}' has no sha256 of 64 hex digits; if the pins lie deeper, name them as FILE#/key",
         where, printable(name));
  }
  const Json* size = record.is_object() ? find_path(record, "size") : nullptr;
  if (size == nullptr) return {*sha256};
  if (!size->is_number_integer() || *size < 0) {
    fail("{}: the size of '{}' must be a whole number of bytes", where, printable(name));
  }
  return {*sha256, size->get<uint64_t>()};
}

Pins parse_json_pins(const Json& root, const std::string& pointer, const std::string& where) {
  const Json* records = nullptr;
  try {
    records = &root.at(Json::json_pointer(pointer));
  } catch (const Json::exception&) {
    fail("{}: there is nothing at #{}", where, printable(pointer));
  }
  if (!records->is_object()) fail("{}: pins must be an object {{name: {{size, sha256}}}}", where);
  Pins pins;
  for (const auto& [name, record] : records->items()) {
    add_pin(pins, name, parse_json_pin(name, record, where), where);
  }
  return pins;
}

bool needs_pin(std::string_view name) {
  return name.ends_with(kShardEnding) || (has_weights_extension(name) && stands_for_weights(name));
}

// A model may be downloaded in part, or without its weights in other forms.
bool may_be_absent(std::string_view name) {
  return needs_pin(name) || (stands_for_weights(name) && name.find('/') != name.npos);
}

bool folder_has(const Folder& folder, const std::string& name) {
  return std::ranges::binary_search(folder.names(), name);
}

// `sha256sum base/*` puts the folder in front of every name. Takes such a prefix off, and gives
// no pins if they name none of the folder's files either way.
Pins relative_to(const Folder& folder, Pins pins) {
  while (std::ranges::none_of(pins, [&](auto& pin) { return folder_has(folder, pin.first); })) {
    const std::string& first = pins.begin()->first;
    const std::string prefix = first.substr(0, first.find('/') + 1);
    if (prefix.empty() || !pins.rbegin()->first.starts_with(prefix)) return {};
    Pins shorter;
    for (const auto& [name, pin] : pins) shorter.emplace(name.substr(prefix.size()), pin);
    pins = std::move(shorter);
  }
  return pins;
}

WrongFile wrong_file(const SourceFile& file, std::string_view what, std::string_view actual,
                     const Path& pin_file, std::string_view pinned) {
  return {file.facts().label,
          fmt::format("its {} is {}, but {} pins {}; fetch the file again, or correct the pin",
                      what, actual, pin_file.native(), pinned)};
}

std::string mismatch_message(const std::vector<WrongFile>& wrong) {
  std::string first = wrong.front().label + ": " + wrong.front().cause;
  if (wrong.size() == 1) return first;
  return fmt::format("{} (and {}, which verify lists)", first,
                     count_of(wrong.size() - 1, "more file"));
}

// Opens the files that have pins, checking their sizes.
std::vector<SourceFilePtr> open_pinned(Folder& folder, const Pins& pins, const Path& pin_file) {
  const bool single_file = has_source_ending(folder.label());
  std::vector<SourceFilePtr> files;
  std::vector<WrongFile> wrong;
  for (const auto& [name, pin] : pins) {
    // A list of sums often has a line for itself, which cannot be right.
    if (name == pin_file.filename() && !needs_pin(name)) continue;
    if (single_file && !folder_has(folder, name)) continue;
    try {
      files.push_back(folder.open(name));
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const Error& error) {
      if (may_be_absent(name)) continue;
      fail("{}, and {} pins it", error.what(), pin_file.native());
    }
    const SourceFile::Facts& facts = files.back()->facts();
    if (pin.size && *pin.size != facts.size) {
      wrong.push_back(wrong_file(*files.back(), "size", std::to_string(facts.size), pin_file,
                                 std::to_string(*pin.size)));
    }
  }
  if (!wrong.empty()) throw PinMismatch(std::move(wrong));
  return files;
}

void check_pinned_hashes(const std::vector<SourceFilePtr>& files, const Pins& pins,
                         const Path& pin_file, const PinOptions& options) {
  std::vector<const SourceFile*> plain;
  plain.reserve(files.size());
  Hasher identities;
  for (const SourceFilePtr& file : files)
    identities.add(plain.emplace_back(file.get())->facts().identity);
  const std::vector<Digest> hashes =
      options.journal.recall({"hashes", to_hex(identities.finish())},
                             [&] { return file_sha256s(plain, options.cache, options.threads); });
  std::vector<WrongFile> wrong;
  for (size_t i = 0; i < files.size(); ++i) {
    const Digest& pinned = pins.at(files[i]->facts().name).sha256;
    if (hashes[i] == pinned) {
      files[i]->identify_by(pinned);
    } else {
      wrong.push_back(
          wrong_file(*files[i], "SHA-256", to_hex(hashes[i]), pin_file, to_hex(pinned)));
    }
  }
  if (!wrong.empty()) throw PinMismatch(std::move(wrong));
}

class PinnedFolder final : public Folder {
 public:
  PinnedFolder(FolderPtr folder, std::set<std::string> checked, Path pin_file)
      : folder_(std::move(folder)), checked_(std::move(checked)), pin_file_(std::move(pin_file)) {}

  const std::string& label() const override { return folder_->label(); }
  const std::vector<std::string>& names() const override { return folder_->names(); }
  bool is_remote() const override { return folder_->is_remote(); }

  SourceFilePtr open(const std::string& name) override {
    return needs_pin(name) ? open_weights(name) : folder_->open(name);
  }

  SourceFilePtr open_weights(const std::string& name) override {
    SourceFilePtr file = folder_->open(name);
    if (!checked_.contains(name)) {
      fail("{}: it has no pin in {}; add one", file->facts().label, pin_file_.native());
    }
    return file;
  }

 private:
  FolderPtr folder_;
  std::set<std::string> checked_;
  Path pin_file_;
};

}  // namespace

Pins parse_pins(std::string_view text, const std::string& pointer, const std::string& where) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("{}: the file is UTF-16; save it as UTF-8", where);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const size_t first = text.find_first_not_of(" \t\r\n");
  const bool is_json = first != text.npos && (text[first] == '{' || text[first] == '[');
  if (!is_json && !pointer.empty()) {
    fail("{}: the file is not JSON, so #{} points at nothing", where, printable(pointer));
  }
  Pins pins = is_json ? parse_json_pins(parse_json(text, where), pointer, where)
                      : parse_sum_lines(text, where);
  if (pins.empty()) fail("{}: the file holds no pins", where);
  return pins;
}

PinMismatch::PinMismatch(std::vector<WrongFile> wrong)
    : LocatedError(mismatch_message(wrong)), files(std::move(wrong)) {}

FolderPtr check_pins(FolderPtr folder, Pins pins, const Path& pin_file, const PinOptions& options) {
  const std::string example = pins.begin()->first;
  pins = relative_to(*folder, std::move(pins));
  if (pins.empty()) {
    fail("{}: none of its files has a pin in {}, which names others such as '{}'", folder->label(),
         pin_file.native(), printable(example));
  }
  const std::vector<SourceFilePtr> files = open_pinned(*folder, pins, pin_file);
  if (options.checks_hashes) check_pinned_hashes(files, pins, pin_file, options);
  std::set<std::string> checked;
  for (const SourceFilePtr& file : files) checked.insert(file->facts().name);
  return std::make_shared<PinnedFolder>(std::move(folder), std::move(checked), pin_file);
}

}  // namespace graftfs
