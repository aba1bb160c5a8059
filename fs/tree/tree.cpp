#include "fs/tree/tree.h"

#include <algorithm>

#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

Inode::Kind kind_of(const ServedFile& file) {
  return file.link ? Inode::Kind::Link : Inode::Kind::File;
}

// This bit keeps the numbers that come from paths apart from the numbers of generations' files.
constexpr uint64_t kPathNumberBit = uint64_t{1} << 63;

uint64_t number_of(const Path& path, Inode::Kind kind) {
  const Digest digest = Hasher().add(path.native()).add(static_cast<uint64_t>(kind)).finish();
  return leading_bits(digest) >> 12 | kPathNumberBit;
}

uint64_t plain_serial(uint64_t number) { return number & ~kPathNumberBit; }

}  // namespace

uint64_t Inode::serial() const { return file ? view->serial_of(number) : plain_serial(number); }

Inode Inode::of_file(const ServedViewPtr& view, uint64_t number) {
  const auto file = view->file(number);
  return {number, kind_of(*file), view, file};
}

Tree::Tree(ServedViews views, time_t created) : views_(std::move(views)), created_(created) {
  add_reports(kInspectionFolder, nullptr);
  std::map<std::string, std::vector<ServedViewPtr>> by_folder;
  for (const auto& [place, view] : views_) by_folder[place.folder].push_back(view);
  for (const auto& [folder, sharing] : by_folder) add_folder(folder, sharing);
}

uint64_t Tree::make_folder(const Path& path) {
  if (path.empty()) return kRoot;
  const uint64_t number = number_of(path, Inode::Kind::Folder);
  if (!folders_.contains(number)) {
    add(path, {number, Inode::Kind::Folder});
    folders_[number].parent = make_folder(path.parent_path());
  }
  return number;
}

void Tree::add(const Path& path, Child child) {
  if (!folders_[make_folder(path.parent_path())].children.emplace(path.filename(), child).second)
    fail("two files would be called '{}'", path.native());
}

void Tree::add_reports(const Path& folder, const ServedViewPtr& view) {
  for (const auto& [name, kind] :
       {std::pair{"status.json", Inode::Kind::Status}, {"metrics", Inode::Kind::Metrics}}) {
    const uint64_t number = number_of(folder / name, kind);
    add(folder / name, {number, kind});
    reports_.emplace(number, Inode{number, kind, view});
  }
}

void Tree::add_folder(const Path& folder, const std::vector<ServedViewPtr>& views) {
  const Path hidden = folder / kInspectionFolder;
  std::map<std::string_view, Digest> shown;
  for (const ServedViewPtr& view : views) {
    by_generation_[view->generation()] = view;
    for (size_t index = 0; index < view->files().size(); ++index) {
      const ServedFile& served = *view->files()[index];
      const ViewFile& file = served.reader->file();
      if (const auto [first, is_new] = shown.emplace(file.path, file.digest);
          is_new || first->second != file.digest)
        add(folder / file.path, {view->file_number(index), kind_of(served)});
    }
    // A view's name is encoded as a tensor's is, since it may have slashes.
    const std::string& name = view->view().name;
    const bool is_main = views.size() == 1 || name == ".";
    add_inspection(is_main ? hidden : hidden / "views" / Path(npy_name(name)).stem(), view);
  }
  if (!folder.empty()) add_reports(hidden, views.front());
}

void Tree::add_inspection(const Path& folder, const ServedViewPtr& view) {
  add(folder / "plan.txt", {view->plan_number(), Inode::Kind::File});
  add(folder / "tensors.tsv", {view->table_number(), Inode::Kind::File});
  folders_[make_folder(folder / "tensors")].tensors_of = view;
}

std::optional<Inode> Tree::find(uint64_t number) const {
  if (folders_.contains(number)) return Inode{number, Inode::Kind::Folder};
  if (const auto report = reports_.find(number); report != reports_.end()) return report->second;
  const auto view = by_generation_.find(ServedView::generation_of(number));
  if (view == by_generation_.end() || !view->second->has_file(number)) return std::nullopt;
  return Inode::of_file(view->second, number);
}

std::optional<Inode> Tree::look_up(uint64_t folder, std::string_view name) const {
  const auto parent = folders_.find(folder);
  if (parent == folders_.end()) return std::nullopt;
  if (const ServedViewPtr& view = parent->second.tensors_of) {
    const auto& files = view->tensor_files();
    const auto found = std::ranges::lower_bound(
        files, name, {}, [](const auto& file) { return std::string_view(file.first); });
    if (found == files.end() || found->first != name) return std::nullopt;
    return find(view->tensor_number(found - files.begin()));
  }
  const auto child = parent->second.children.find(name);
  if (child == parent->second.children.end()) return std::nullopt;
  return find(child->second.number);
}

std::vector<FolderEntry> Tree::list(uint64_t folder) const {
  const Folder& listed = folders_.at(folder);
  std::vector<FolderEntry> entries{{".", plain_serial(folder), Inode::Kind::Folder},
                                   {"..", plain_serial(listed.parent), Inode::Kind::Folder}};
  for (const auto& [name, child] : listed.children) {
    if (name == kInspectionFolder) continue;
    const auto view = by_generation_.find(ServedView::generation_of(child.number));
    entries.push_back({name,
                       view == by_generation_.end() ? plain_serial(child.number)
                                                    : view->second->serial_of(child.number),
                       child.kind});
  }
  if (const ServedViewPtr& view = listed.tensors_of) {
    size_t index = 0;
    for (const auto& file : view->tensor_files())
      entries.push_back(
          {file.first, view->serial_of(view->tensor_number(index++)), Inode::Kind::File});
  }
  return entries;
}

}  // namespace graftfs
