#include "overlay/source/pins.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "overlay/source/file_hash.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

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
