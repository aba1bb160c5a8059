#include "overlay/source/local/local_folder.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/text.h"
#include "codec/gguf.h"
#include "codec/zip.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

namespace stdfs = std::filesystem;

constexpr size_t kMaxFolderEntries = 100'000;
constexpr size_t kMaxFolderDepth = 32;

class FolderLister {
 public:
  FolderLister(const Path& root, const std::string& label, const LocalFolderOptions& options,
               Diagnostics& diagnostics)
      : root_(root), label_(label), options_(options), diagnostics_(diagnostics) {}

  std::vector<std::string> list() && {
    visit_folder(root_, "");
    std::ranges::sort(names_);
    return std::move(names_);
  }

 private:
  void visit_folder(const Path& folder, const std::string& prefix) {
    std::error_code error;
    const stdfs::directory_iterator entries(folder, error);
    errno = error.value();
    if (error && (prefix.empty() || errno == EMFILE || errno == ENFILE)) fail_errno(label_, "list");
    if (error) return leave_out(prefix, error.message());
    if (ancestors_.size() == kMaxFolderDepth)
      fail("{}/{}: folders are nested over {} deep", label_, prefix, kMaxFolderDepth);
    ancestors_.push_back(folder);
    for (const stdfs::directory_entry& entry : entries)
      visit(entry, prefix + entry.path().filename().native());
    ancestors_.pop_back();
  }

  void visit(const stdfs::directory_entry& entry, const std::string& name) {
    if (++entries_ > kMaxFolderEntries)
      fail("{}: it holds over {}; is it a model folder?", label_,
           count_of(kMaxFolderEntries, "file"));
    if (entry.path() == options_.destination) return;
    std::error_code broken;
    const bool is_link = entry.is_symlink();
    const Path real = is_link ? stdfs::canonical(entry.path(), broken) : entry.path();
    // A broken link is listed, so that it is an error only for a view that needs it.
    if (broken) return names_.push_back(name);
    if (!options_.destination.empty() && is_within(real, options_.destination))
      throw InputInDestination(
          fmt::format("{}/{}: it points into the mount point or export folder {}", label_, name,
                      options_.destination.native()));
    if (is_link && options_.confine_links && !stays_inside(real) && !is_weights(real, name))
      return leave_out(name,
                       "a link that leads out of the source, on a mount that others can read");
    if (entry.is_regular_file()) return names_.push_back(name);
    if (!entry.is_directory()) return leave_out(name, "not a regular file");
    if (std::ranges::any_of(ancestors_, [&](const Path& above) { return is_within(above, real); }))
      return leave_out(name, "a link to a folder that contains it");
    visit_folder(real, name + "/");
  }

  // A snapshot's files lie in the blobs of its repository, or in those that the whole cache shares.
  bool stays_inside(const Path& real) const {
    for (Path above = root_; above.has_relative_path(); above = above.parent_path()) {
      if (above.filename() != "snapshots") continue;
      const Path repository = above.parent_path(), shared = repository.parent_path() / "blobs";
      if (is_within(real, repository / "blobs") ||
          (is_within(real, shared) && stdfs::exists(shared / ".huggingface-shared-blobs")))
        return true;
    }
    return is_within(real, root_);
  }

  static bool is_weights(const Path& real, const std::string& name) {
    try {
      if (!has_source_ending(name)) return false;
      const SourceFilePtr file = open_local_file(real, name, name);
      if (has_torch_ending(name))
        return ZipArchive(file->facts().size, [&](uint64_t at, Bytes out) { file->read(at, out); })
            .first_name()
            .ends_with("/data.pkl");
      std::array<std::byte, 8> start{};
      file->read(0, start);
      if (name.ends_with(kGgufEnding)) return text_of(start).starts_with(kGgufMagic);
      return header_length(start, file->facts().size) > 0;
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const Error&) {
      return false;
    }
  }

  void leave_out(std::string_view name, std::string_view reason) {
    diagnostics_.report(code::kUnreadFile, "{}/{} is left out: {}", label_, name, reason);
  }

  const Path& root_;
  const std::string& label_;
  const LocalFolderOptions& options_;
  Diagnostics& diagnostics_;
  std::vector<Path> ancestors_;
  std::vector<std::string> names_;
  size_t entries_ = 0;
};

class LocalFolder final : public Folder {
 public:
  LocalFolder(Path root, std::string label, Path root_label, std::vector<std::string> names,
              LocalFileOptions options)
      : root_(std::move(root)),
        root_label_(std::move(root_label)),
        label_(std::move(label)),
        names_(std::move(names)),
        options_(std::move(options)) {}

  const std::string& label() const override { return label_; }
  const std::vector<std::string>& names() const override { return names_; }

  SourceFilePtr open(const std::string& name) override {
    {
      const std::lock_guard lock(mutex_);
      if (const auto known = opened_.find(name); known != opened_.end()) return known->second;
    }
    const std::string file_label = root_label_ / name;
    if (!std::ranges::binary_search(names_, name)) fail("{}: the file is missing", file_label);
    SourceFilePtr file = open_local_file(root_ / name, name, file_label, options_);
    const std::lock_guard lock(mutex_);
    return opened_.emplace(name, std::move(file)).first->second;
  }

 private:
  Path root_, root_label_;
  std::string label_;
  std::vector<std::string> names_;
  LocalFileOptions options_;
  std::mutex mutex_;
  std::map<std::string, SourceFilePtr> opened_;
};

}  // namespace

FolderPtr open_local_folder(const Path& path, const std::string& label,
                            const LocalFolderOptions& options, Diagnostics& diagnostics) {
  Journal& journal = *options.files.journal;
  if (!journal.is_directory(path)) {
    auto names = journal.recall({"parts", path.native()}, [&] {
      std::vector<std::string> parts = parts_of_split(path.filename());
      std::erase_if(parts, [&](const std::string& name) {
        return !stdfs::exists(path.parent_path() / name);
      });
      return parts;
    });
    return std::make_shared<LocalFolder>(path.parent_path(), label, Path(label).parent_path(),
                                         std::move(names), options.files);
  }
  const Path root = journal.real_path(path);
  auto names = journal.recall({"listing", root.native()}, [&] {
    return FolderLister(root, label, options, diagnostics).list();
  });
  return std::make_shared<LocalFolder>(root, label, label, std::move(names), options.files);
}

}  // namespace graftfs
