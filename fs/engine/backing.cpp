#include "fs/engine/backing.h"

#include <unistd.h>

#include "overlay/plan/watch.h"

namespace graftfs {

const File* Backing::file() const {
  return shard ? &shard->file() : source != nullptr ? source->local() : nullptr;
}

bool Backing::is_replaced() const {
  return link && file() != nullptr && !leads_to(*link, *file()) &&
         ::access(link->c_str(), F_OK) == 0;
}

// A disk error does not count as a change, since the reader gets that error itself.
std::optional<std::string> Backing::find_change() const try {
  if (shard && shard->check(1) == FinishedShard::Trust::Damaged)
    return "its copy in the cache was written to, or cannot be checked";
  if (shard) return std::nullopt;
  if (is_replaced()) return fmt::format("{}: replaced by another file", source->facts().label);
  try {
    source->is_stale();  // It also learns of writes that leave the times alone.
    source->check_unchanged();
  } catch (const Error& error) {
    if (source->is_stale()) return error.what();
  }
  return std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

std::string changed_under_reader(std::string_view path, std::string_view change) {
  return fmt::format("{} changed under a reader, which may have a mix of old and new bytes: {}",
                     path, change);
}

bool Settling::is_over(const Backing& changed, std::chrono::milliseconds settle) {
  const File& file = *changed.file();
  std::optional<int64_t> stamp = changed.shard ? file.change_time() : changed.source->write_stamp();
  if (changed.is_replaced() && is_being_saved(file.path().parent_path())) stamp.reset();
  if (!stamp || stamp != stamp_) since_ = Moment::clock::now();
  stamp_ = stamp;
  return Moment::clock::now() - since_ >= settle;
}

}  // namespace graftfs
