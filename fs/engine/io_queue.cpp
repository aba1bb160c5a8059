#include "fs/engine/io_queue.h"

#include <utility>

namespace graftfs {
namespace {

constexpr const char* kStalledError = "the disk does not answer";

}  // namespace

IoQueue::IoQueue(const char* name, unsigned most_threads,
                 std::optional<std::chrono::milliseconds> timeout)
    : timeout_(timeout), workers_(name, 1, most_threads) {}

void IoQueue::run(Urgency urgency, Task task, Then then, std::optional<Deadline> deadline) {
  std::unique_lock lock(mutex_);
  if (stalling_ > 0) {
    lock.unlock();
    return then(kStalledError);
  }
  const auto ticket = tickets_.insert(tickets_.end(), {std::move(then), std::move(deadline)});
  lock.unlock();
  workers_.submit(urgency, [this, ticket, task = std::move(task)] { perform(ticket, task); });
}

void IoQueue::perform(Tickets::iterator ticket, const Task& task) {
  std::string error;
  std::unique_lock lock(mutex_);
  if (ticket->then) {
    ticket->started = Moment::clock::now();
    lock.unlock();
    try {
      task();
    } catch (const std::exception& failure) {
      error = describe(failure);
    }
    lock.lock();
  }
  const Then then = std::exchange(ticket->then, nullptr);
  if (ticket->stalls) --stalling_;
  tickets_.erase(ticket);
  lock.unlock();
  if (then) then(error);
}

void IoQueue::expire(Moment now) {
  std::vector<std::pair<Then, std::string>> late;
  {
    const std::lock_guard lock(mutex_);
    for (Ticket& ticket : tickets_) {
      if (!timeout_ || !ticket.started || ticket.stalls || now - *ticket.started < *timeout_)
        continue;
      ticket.stalls = true;
      ++stalling_;
    }
    for (Ticket& ticket : tickets_) {
      const bool is_due = ticket.deadline && now >= ticket.deadline->time;
      if (ticket.then && (is_due || stalling_ > 0)) {
        late.emplace_back(std::exchange(ticket.then, nullptr),
                          is_due ? ticket.deadline->error : kStalledError);
      }
    }
  }
  for (const auto& [then, error] : late) then(error);
}

}  // namespace graftfs
