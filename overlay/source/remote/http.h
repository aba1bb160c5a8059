#pragma once

// Single HTTP requests over libcurl. Redirects and retries are the caller's.

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "overlay/source/remote/settings.h"

namespace graftfs {

using Deadline = std::chrono::steady_clock::time_point;
inline constexpr Deadline kNoDeadline = Deadline::max();

// An absolute http or https URL.
struct Url {
  std::string text;    // May be signed, so it never goes into a message.
  std::string origin;  // scheme://host:port

  // `reference` may be relative to `base`.
  static std::optional<Url> parse(const std::string& reference, const Url* base = nullptr);
};

// Percent-encodes all but unreserved characters and those in `keep`.
std::string url_encode(std::string_view text, std::string_view keep = {});
std::string url_decode(const std::string& text);

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string, std::less<>> headers;  // Names in lower case.

  bool succeeded() const { return status == 200 || status == 206; }
  bool redirects() const { return status / 100 == 3; }
  // Empty if there is no such header.
  std::string header(std::string_view name) const;
};

// Takes the body of a successful response. Either function may throw to end the request.
struct Receiver {
  std::function<void(const HttpResponse&)> start;
  std::function<bool(ConstBytes)> take;  // False if no more is wanted.
};

// The request broke off below HTTP.
class ConnectionError : public Error {
 public:
  ConnectionError(const std::string& cause, bool was_connected)
      : Error(cause), connected(was_connected) {}

  bool connected;
};

// Keeps connections open between requests. Thread-safe.
class Http {
 public:
  explicit Http(const HubSettings& settings);

  HttpResponse get(const Url& url, const std::vector<std::string>& headers, Deadline deadline,
                   const Receiver& receiver);

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;

  Handle take_handle();

  const HubSettings& settings_;
  std::mutex mutex_;
  std::vector<Handle> idle_;
};

}  // namespace graftfs
