#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "overlay/source/remote/http.h"
#include "overlay/source/source_file.h"

namespace graftfs {

// The Hub gave no answer, as opposed to a refusal.
class HubUnavailable : public Error {
 public:
  using Error::Error;
};

// Speaks to the Hub: the token, redirects, retries and what each refusal means. Thread-safe.
// Errors give the cause; the caller adds what was asked for.
class HubClient {
 public:
  struct Page {
    std::string body;
    std::optional<Url> next;
  };
  // Receives consecutive bytes, each once, with their offset in the file.
  using Sink = std::function<void(uint64_t offset, ConstBytes bytes)>;

  explicit HubClient(HubSettings settings);

  const HubSettings& settings() const { return settings_; }
  // `path` is already encoded.
  Url url(const std::string& path) const;

  // Without `may_retry`, it makes one short try.
  Page get_page(const Url& url, bool may_retry = true);
  // Resumes after a cut. `file_size` is what the listing says, and every reply must agree.
  void get_range(const Url& url, uint64_t file_size, ByteRange range, Deadline deadline,
                 const Sink& sink);
  // Whether the server has answered a range request with a whole file.
  bool ignores_ranges() const { return ignores_ranges_; }

 private:
  struct RangeRequest {
    std::string header;
    bool is_whole_file;
    Deadline deadline;
    const Receiver& receiver;
  };

  // One request: the only place that adds the token. If that is refused and has been renewed since
  // it was read, the request is made again.
  HttpResponse ask(const Url& url, const std::vector<std::string>& headers, Deadline deadline,
                   const Receiver& receiver);
  HttpResponse ask_for_range(const Url& url, const RangeRequest& request);
  HubToken token() const;
  bool gets_token(const Url& url) const;
  // Both follow redirects and return the URL that answered. get_file remembers it.
  Url follow_redirects(const Url& url, const std::function<HttpResponse(const Url&)>& request);
  Url get_file(const Url& url, const RangeRequest& request);
  uint64_t body_offset(const HttpResponse& response, uint64_t file_size, ByteRange asked);
  [[noreturn]] void refuse(const Url& url, const HttpResponse& response) const;

  HubSettings settings_;
  Http http_{settings_};
  std::string origin_;
  std::atomic<bool> ignores_ranges_ = false;
  mutable std::mutex mutex_;
  HubToken token_ = HubToken::from_environment();
  // Where each file was last found. Asking the Hub again for each range would use up its quota.
  std::map<std::string, Url> addresses_;
  // Why a request without a deadline failed. A hundred shards must not each wait to learn it.
  std::string gave_up_;
};

}  // namespace graftfs
