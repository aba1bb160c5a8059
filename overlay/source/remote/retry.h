#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "overlay/source/remote/http.h"

namespace graftfs {

// The Hub gave no answer, as opposed to a refusal.
class HubUnavailable : public Error {
 public:
  using Error::Error;
};

// An answer that another try may cure.
class PassingFault : public Error {
 public:
  explicit PassingFault(const std::string& cause,
                        std::optional<std::chrono::seconds> asked_wait = std::nullopt)
      : Error(cause), wait(asked_wait) {}

  std::optional<std::chrono::seconds> wait;
};

// Throws PassingFault if the status says that the server is busy or limits our rate.
void check_not_busy(const Url& url, const HttpResponse& response);

// The tries of one request.
class Retries {
 public:
  static constexpr unsigned kUsual = 5;

  Retries(unsigned count, Deadline deadline) : count_(count), deadline_(deadline) {}

  // Calls `attempt` until it returns, waiting after each PassingFault or ConnectionError.
  // Throws HubUnavailable when the tries or the time have run out.
  void run(const std::function<void()>& attempt);
  // A try that brought new bytes is not counted against the request.
  void note_progress() { progressed_ = true; }

 private:
  void wait_or_give_up(const Error& fault, std::optional<std::chrono::seconds> asked,
                       unsigned allowed);

  unsigned count_, failures_ = 0;
  Deadline deadline_;
  std::chrono::seconds waited_{0};
  bool progressed_ = false, ever_connected_ = false;
};

}  // namespace graftfs
