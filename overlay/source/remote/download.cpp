#include "overlay/source/remote/download.h"

#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "overlay/source/remote/hub_file.h"

namespace graftfs {
namespace {

constexpr unsigned kHubConnections = 8;
constexpr uint64_t kHubRequestBytes = 16 * kMiB;
// At most this share of a file is spent on the gaps between merged ranges.
constexpr uint64_t kGapShare = 256;
// Each round ends with a check of what was stored, so one is enough on a sound disk.
constexpr unsigned kMaxDownloadRounds = 3;

struct FileDownload {
  const HubFile* file;
  const Ranges* used;
  Ranges lacking;
};

uint64_t find_lacking(std::vector<FileDownload>& downloads) {
  parallel_for(downloads.size(), kHubConnections, [&](size_t i) {
    downloads[i].lacking = downloads[i].file->lacking(*downloads[i].used);
  });
  uint64_t total = 0;
  for (const FileDownload& download : downloads) total += total_length(download.lacking);
  return total;
}

void make_room_for(const std::vector<FileDownload>& downloads) {
  uint64_t overflow = 0;
  for (const FileDownload& download : downloads) {
    if (download.lacking.empty() || download.file->make_room(download.lacking)) continue;
    overflow += total_length(download.lacking);
  }
  if (overflow == 0) return;
  const std::string problem =
      fmt::format("the cache has no room for {} from the Hub", human_size(overflow));
  std::error_code error;
  const uint64_t available = std::filesystem::space(overflow_folder(), error).available;
  if (error || overflow > available - available / 10) {
    fail("{}, and {} has no room either; choose a larger --cache-size or another --cache", problem,
         overflow_folder().string());
  }
  logger().warn("{}, so it goes to {} and will be downloaded again next time", problem,
                overflow_folder().string());
}

void download_lacking(const std::vector<FileDownload>& downloads, uint64_t total) {
  std::vector<std::pair<const FileDownload*, Ranges>> requests;
  for (const FileDownload& download : downloads) {
    const uint64_t spare = download.file->facts().size / kGapShare;
    for (Ranges& request : group_into_requests(download.lacking, kHubRequestBytes, spare)) {
      requests.emplace_back(&download, std::move(request));
    }
  }
  Progress progress("downloading", total);
  parallel_for(requests.size(), kHubConnections, [&](size_t i) {
    const auto& [download, request] = requests[i];
    download->file->fetch_ahead(request, download->lacking, progress);
  });
}

void check_whole_files(const std::vector<FileDownload>& downloads) {
  uint64_t total = 0;
  for (const FileDownload& download : downloads) total += download.file->unchecked_bytes();
  if (total == 0) return;
  Progress progress("checking", total);
  parallel_for(downloads.size(), kHubConnections,
               [&](size_t i) { downloads[i].file->check_if_whole(&progress); });
}

void download_all(std::vector<FileDownload>& downloads) {
  uint64_t total = find_lacking(downloads);
  for (unsigned round = 0;; ++round) {
    if (total > 0) {
      make_room_for(downloads);
      download_lacking(downloads, total);
    }
    check_whole_files(downloads);
    total = find_lacking(downloads);
    if (total == 0) return;
    if (round + 1 == kMaxDownloadRounds) {
      fail("the cache does not keep what is downloaded to it; check its disk, or use --cache");
    }
  }
}

std::vector<FileDownload> downloads_of(const std::vector<SourceUse>& uses) {
  std::vector<FileDownload> downloads;
  for (const SourceUse& use : uses) {
    if (const auto* file = dynamic_cast<const HubFile*>(use.file)) {
      downloads.push_back({file, &use.ranges});
    }
  }
  return downloads;
}

}  // namespace

void prepare_hub_files(const std::vector<SourceUse>& uses, bool lazy) {
  std::vector<FileDownload> downloads = downloads_of(uses);
  if (lazy) {
    check_whole_files(downloads);
    for (const FileDownload& download : downloads) download.file->require_same_download();
  } else {
    download_all(downloads);
  }
  for (const FileDownload& download : downloads) download.file->start_serving(*download.used, lazy);
}

void resume_hub_files(const std::vector<SourceUse>& uses, bool lazy) {
  for (const FileDownload& download : downloads_of(uses)) {
    if (lazy) download.file->require_same_download();
    download.file->start_serving(*download.used,
                                 lazy || download.file->missing_bytes(*download.used) > 0);
  }
}

void check_hub_files(const std::vector<const SourceFile*>& files) {
  for (const SourceFile* source : files)
    if (const auto* file = dynamic_cast<const HubFile*>(source)) file->check_if_whole();
}

}  // namespace graftfs
