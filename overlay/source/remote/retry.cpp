#include "overlay/source/remote/retry.h"

#include <re2/re2.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>
#include <utility>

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

}  // namespace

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

void Retries::run(const std::function<void()>& attempt) {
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

void Retries::wait_or_give_up(const Error& fault, std::optional<seconds> asked, unsigned allowed) {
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
    throw HubUnavailable(asked ? fmt::format("{}; try again in {} s", fault.what(), asked->count())
                               : fmt::format("{}; gave up at the deadline", fault.what()));
  }
  spdlog::log(wait > seconds(1) ? spdlog::level::warn : spdlog::level::debug,
              "{}; trying again in {} s", fault.what(), wait.count());
  std::this_thread::sleep_for(wait);
}

}  // namespace graftfs
