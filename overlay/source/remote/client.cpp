#include "overlay/source/remote/client.h"

#include <re2/re2.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/text.h"

namespace graftfs {
namespace {

using std::chrono::seconds;

// The Hub counts requests in windows of five minutes.
constexpr seconds kMaxTotalWait{330};
constexpr seconds kLongestBackoff{8};

std::optional<seconds> wait_asked_by(const HttpResponse& response) {
  int64_t count = 0;
  if (response.status == 429 &&
      RE2::PartialMatch(response.header("ratelimit"), R"(\bt\s*=\s*(\d{1,9}))", &count)) {
    return seconds(count + 1);
  }
  if (RE2::FullMatch(response.header("retry-after"), R"((\d{1,9}))", &count)) return seconds(count);
  return std::nullopt;
}

// An answer that another try may cure.
class PassingFault : public Error {
 public:
  explicit PassingFault(const std::string& cause,
                        std::optional<std::chrono::seconds> asked_wait = std::nullopt)
      : Error(cause), wait(asked_wait) {}

  std::optional<std::chrono::seconds> wait;
};

// Throws PassingFault if the status says that the server is busy or limits our rate.
void check_not_busy(const Url& url, const HttpResponse& response) {
  const int status = response.status;
  if (status == 429) {
    throw PassingFault(fmt::format("{}: rate limit reached (HTTP 429)", url.origin),
                       wait_asked_by(response));
  }
  if (status == 408 || status == 500 || (status >= 502 && status <= 504)) {
    throw PassingFault(fmt::format("{}: the server is failing (HTTP {})", url.origin, status),
                       wait_asked_by(response));
  }
}

// The tries of one request.
class Retries {
 public:
  static constexpr unsigned kUsual = 5;

  Retries(unsigned count, Deadline deadline) : count_(count), deadline_(deadline) {}

  // Calls `attempt` until it returns, waiting after each PassingFault or ConnectionError.
  // Throws HubUnavailable when the tries or the time have run out.
  void run(const std::function<void()>& attempt) {
    for (;;) {
      try {
        return attempt();
      } catch (const PassingFault& fault) {
        wait_or_give_up(fault, fault.wait, count_);
      } catch (const ConnectionError& fault) {
        // With no network at all, a mistyped path should not take half a minute to report.
        const bool hopeless = !fault.connected && !ever_connected_;
        wait_or_give_up(fault, std::nullopt, hopeless ? std::min(count_, 1U) : count_);
      }
    }
  }

  // A try that brought new bytes is not counted against the request.
  void note_progress() { progressed_ = true; }

 private:
  void wait_or_give_up(const Error& fault, std::optional<std::chrono::seconds> asked,
                       unsigned allowed) {
    seconds wait = asked.value_or(std::min(seconds(1 << failures_), kLongestBackoff));
    if (std::exchange(progressed_, false)) {
      ever_connected_ = true;
      failures_ = 0;
      wait = waited_ = seconds(0);
    } else if (++failures_ > allowed) {
      throw HubUnavailable(fmt::format("{}; check the network and try again", fault.what()));
    }
    waited_ += wait;
    if (waited_ > kMaxTotalWait || Deadline::clock::now() + wait >= deadline_) {
      throw HubUnavailable(asked
                               ? fmt::format("{}; try again in {} s", fault.what(), asked->count())
                               : fmt::format("{}; gave up at the deadline", fault.what()));
    }
    logger().log(wait > seconds(1) ? spdlog::level::warn : spdlog::level::debug,
                 "{}; trying again in {} s", fault.what(), wait.count());
    std::this_thread::sleep_for(wait);
  }

  unsigned count_, failures_ = 0;
  Deadline deadline_;
  std::chrono::seconds waited_{0};
  bool progressed_ = false, ever_connected_ = false;
};

constexpr unsigned kMaxRedirects = 10;
constexpr uint64_t kMaxPageBytes = 16 * kMiB;
constexpr std::chrono::seconds kShortTry{5};
constexpr std::chrono::seconds kAtOnce{0};

Url resolve_link(const std::string& reference, const Url& from) {
  std::optional<Url> target = Url::parse(reference, &from);
  if (!target) fail("{} points to something that is not an http or https URL", from.origin);
  if (from.origin.starts_with("https:") && !target->origin.starts_with("https:")) {
    fail("{} points to {}, which is not encrypted", from.origin, target->origin);
  }
  return std::move(*target);
}

}  // namespace

HubClient::HubClient(HubSettings settings) : settings_(std::move(settings)) {
  origin_ = url("/").origin;
}

Url HubClient::url(const std::string& path) const {
  std::optional<Url> parsed = Url::parse(settings_.endpoint + path);
  if (!parsed) fail("HF_ENDPOINT must be a URL that starts with https:// or http://");
  return std::move(*parsed);
}

// The server's own words are left out: they could quote the token.
void HubClient::refuse(const Url& url, const HttpResponse& response) const {
  const int status = response.status;
  const std::string code = response.header("x-error-code");
  const char* advice = token().text.empty() ? "set HF_TOKEN or run 'hf auth login'"
                                            : "check that your token may read it";
  // With a token that it knows, the Hub refuses by 403 or 404.
  if (status == 401 && gets_token(url)) {
    fail(
        "the Hub does not accept the token from {} (HTTP 401); log in again with 'hf auth login', "
        "or set HF_TOKEN to a new token",
        token().origin);
  }
  if (code == "GatedRepo") {
    fail("the repository is gated; ask for access on its page, and {}", advice);
  }
  if (code == "RevisionNotFound") {
    fail("the repository has no such revision (write a slash in one as %2F)");
  }
  if (code == "EntryNotFound") fail("the file is not found on the Hub");
  if (code == "RepoNotFound" || status == 401 || status == 404) {
    fail("not found on the Hub (HTTP {}); check the name, and if it is private, {}", status,
         advice);
  }
  if (status == 403) fail("the Hub denies access (HTTP 403); {}", advice);
  fail("{} answered HTTP {}", url.origin, status);
}

HttpResponse HubClient::ask(const Url& url, const std::vector<std::string>& headers,
                            Deadline deadline, const Receiver& receiver) {
  if (settings_.offline)
    throw HubUnavailable("not in the cache, and HF_HUB_OFFLINE is set, or offline was asked for");
  const auto ask_with = [&](const std::string& secret) {
    std::vector<std::string> all = headers;
    all.emplace_back("Accept-Encoding: identity");
    if (!secret.empty() && url.origin == origin_) all.push_back("Authorization: Bearer " + secret);
    return http_.get(url, all, deadline, receiver);
  };
  const std::string sent = token().text;
  HttpResponse response = ask_with(sent);
  if (response.status != 401 || url.origin != origin_) return response;
  // huggingface_hub replaces a token that is about to expire, and a mount may outlive many.
  const HubToken renewed = HubToken::from_environment();
  if (renewed.text.empty() || renewed.text == sent) return response;
  {
    const std::lock_guard lock(mutex_);
    token_ = renewed;
  }
  return ask_with(renewed.text);
}

HubToken HubClient::token() const {
  const std::lock_guard lock(mutex_);
  return token_;
}

bool HubClient::gets_token(const Url& url) const {
  return url.origin == origin_ && !token().text.empty();
}

Url HubClient::follow_redirects(const Url& url,
                                const std::function<HttpResponse(const Url&)>& request) {
  Url place = url;
  for (unsigned hop = 0; hop <= kMaxRedirects; ++hop) {
    const HttpResponse response = request(place);
    if (response.succeeded()) return place;
    check_not_busy(place, response);
    if (hop > 0 && response.status / 100 == 4 && response.header("x-error-code").empty() &&
        !(response.status == 401 && gets_token(place))) {
      // A signed address has expired, as a rule. The next try asks the Hub for a new one.
      throw PassingFault(
          fmt::format("{}: the download was refused (HTTP {})", place.origin, response.status),
          kAtOnce);
    }
    if (!response.redirects()) refuse(place, response);
    place = resolve_link(response.header("location"), place);
  }
  fail("{} redirects more than {} times", place.origin, kMaxRedirects);
}

// A resolver may sign its redirect for just the range that it was sent, and the address is to
// serve every range. So the redirect that is followed is the one given to a request without any.
HttpResponse HubClient::ask_for_range(const Url& url, const RangeRequest& request) {
  const auto ranged = [&] {
    return ask(url, {request.header}, request.deadline, request.receiver);
  };
  const auto plain = [&] {
    const Receiver hang_up{[](const HttpResponse&) {}, [](ConstBytes) { return false; }};
    return ask(url, {}, request.deadline, request.is_whole_file ? request.receiver : hang_up);
  };
  if (url.origin == origin_) {
    const HttpResponse response = plain();
    return response.succeeded() && !request.is_whole_file ? ranged() : response;
  }
  // Another host is the file's own as a rule, but a mirror may have sent us on to the Hub.
  HttpResponse response = ranged();
  if (!response.redirects() || request.is_whole_file) return response;
  const HttpResponse unbound = plain();
  return unbound.redirects() ? unbound : response;
}

Url HubClient::get_file(const Url& url, const RangeRequest& request) {
  std::optional<Url> place;
  {
    const std::lock_guard lock(mutex_);
    if (const auto known = addresses_.find(url.text); known != addresses_.end()) {
      place = known->second;
    }
  }
  try {
    if (place && ask(*place, {request.header}, request.deadline, request.receiver).succeeded())
      return *place;
  } catch (const Error&) {
    const std::lock_guard lock(mutex_);
    addresses_.erase(url.text);
    throw;
  }
  Url found_at =
      follow_redirects(url, [&](const Url& next) { return ask_for_range(next, request); });
  const std::lock_guard lock(mutex_);
  addresses_.insert_or_assign(url.text, found_at);
  return found_at;
}

HubClient::Page HubClient::get_page(const Url& url, bool may_retry) {
  static const RE2 next_link(R"(<([^>]*)>[^<]*;\s*rel="?next\b)");
  const Deadline deadline = may_retry ? kNoDeadline : Deadline::clock::now() + kShortTry;
  Page page;
  std::string links;
  const Receiver receiver{[&](const HttpResponse& response) {
                            page.body.clear();
                            links = response.header("link");
                          },
                          [&](ConstBytes bytes) {
                            page.body += text_of(bytes);
                            if (page.body.size() > kMaxPageBytes) {
                              fail("{} sent a reply of more than {}", url.origin,
                                   human_size(kMaxPageBytes));
                            }
                            return true;
                          }};
  Retries(may_retry ? Retries::kUsual : 0, deadline).run([&] {
    const Url found_at =
        follow_redirects(url, [&](const Url& place) { return ask(place, {}, deadline, receiver); });
    std::string next;
    if (RE2::PartialMatch(links, next_link, &next)) page.next = resolve_link(next, found_at);
  });
  return page;
}

// Where in the file the body starts. Throws unless the headers show that it is part of the file.
uint64_t HubClient::body_offset(const HttpResponse& response, uint64_t file_size, ByteRange asked) {
  static const RE2 content_range(R"(bytes (\d+)-(\d+)/(\d+|\*))");
  const std::string encoding = response.header("content-encoding");
  if (!encoding.empty() && encoding != "identity") {
    fail("the server compressed the file against our request; check any proxy on the way");
  }
  const std::string length = response.header("content-length");
  const std::string range = response.header("content-range");
  if (response.status == 200 && range.empty()) {
    // Without a length this could be any page, unless the file's hash is going to cover it.
    if (length.empty() ? asked.length != file_size : length != std::to_string(file_size)) {
      fail(
          "the server sent neither the range asked for nor the file's {} bytes; check HF_ENDPOINT "
          "and any proxy on the way",
          file_size);
    }
    if (asked.length != file_size) ignores_ranges_ = true;
    return 0;
  }
  uint64_t first = 0, last = 0;
  std::string total;
  if (!RE2::FullMatch(range, content_range, &first, &last, &total) || first != asked.offset ||
      last < first || last >= file_size || (total != "*" && total != std::to_string(file_size)) ||
      (!length.empty() && length != std::to_string(last - first + 1))) {
    throw PassingFault(fmt::format("the server's Content-Range does not fit bytes {}-{} of {}",
                                   asked.offset, asked.offset + asked.length - 1, file_size),
                       kAtOnce);
  }
  return first;
}

void HubClient::get_range(const Url& url, uint64_t file_size, ByteRange range, Deadline deadline,
                          const Sink& sink) {
  const uint64_t end = range.offset + range.length;
  uint64_t next = range.offset;  // The first byte that the sink still lacks.
  uint64_t position = 0;         // The offset of the body's next byte.
  Retries retries(Retries::kUsual, deadline);
  const Receiver receiver{[&](const HttpResponse& response) {
                            position = body_offset(response, file_size, {next, end - next});
                          },
                          [&](ConstBytes bytes) {
                            const uint64_t start = std::exchange(position, position + bytes.size());
                            const uint64_t stop = std::min(position, end);
                            if (stop > next) {
                              sink(next, bytes.subspan(next - start, stop - next));
                              next = stop;
                              retries.note_progress();
                            }
                            return position <= end;
                          }};
  const auto attempt = [&] {
    if (next == end) return;
    const Url found_at = get_file(url, {fmt::format("Range: bytes={}-{}", next, end - 1),
                                        end - next == file_size, deadline, receiver});
    if (next < end) throw PassingFault(found_at.origin + ": the reply ended early");
  };
  if (deadline != kNoDeadline) return retries.run(attempt);

  std::unique_lock lock(mutex_);
  if (!gave_up_.empty()) throw HubUnavailable(gave_up_);
  lock.unlock();
  try {
    retries.run(attempt);
  } catch (const HubUnavailable& error) {
    lock.lock();
    gave_up_ = error.what();
    throw;
  }
}

}  // namespace graftfs
