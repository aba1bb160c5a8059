#include "fs/engine/scheduler.h"

#include "base/log.h"
#include "fs/engine/engine.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

// One waiter that throws must not keep the others waiting.
void tell(const Scheduler::Then& then, const WorkResult& result) try {
  if (then) then(result);
} catch (const std::exception& error) {
  logger().error("{}", describe(error));
}

}  // namespace

void Scheduler::schedule(const WorkPtr& work, Urgency urgency, Moment arrival, Then then) {
  std::unique_lock lock(mutex_);
  const auto [place, is_new] = pending_.try_emplace(work->key);
  Pending& pending = place->second;
  Attempt& latest = pending.latest;
  if (is_new) latest = {work, State::LookingUp, ++transitions_, urgency, arrival};
  if (latest.state == State::Storing) {
    const WorkResult result = pending.result;
    lock.unlock();
    return tell(then, result);
  }
  if (then) pending.waiters.push_back({urgency, arrival, std::move(then)});
  if (!is_new && (urgency >= latest.urgency || latest.state == State::Computing)) return;
  latest.urgency = urgency;
  latest.arrival = arrival;
  const Attempt attempt = latest;
  lock.unlock();
  begin(attempt);
}

Scheduler::Pending* Scheduler::pending_of(const Attempt& attempt) {
  const auto found = pending_.find(attempt.work->key);
  const bool is_current =
      found != pending_.end() && found->second.latest.transition == attempt.transition;
  return is_current ? &found->second : nullptr;
}

// Every state starts here, and goes on only on queues that report what is thrown, so no waiter is
// forgotten.
void Scheduler::begin(const Attempt& attempt) try {
  switch (attempt.state) {
    case State::LookingUp:
      return look_up(attempt);
    case State::Waiting:
      return wait_for_parts(attempt);
    case State::Loading:
      return load_sources(attempt);
    case State::Queued:
      return engine_.compute.submit(attempt.urgency,
                                    [this, attempt] { advance(attempt, State::Computing); });
    case State::Computing:
      return deliver(attempt, {.pieces = attempt.work->compute(), .is_fresh = true});
    case State::Storing:
      return;
  }
} catch (const std::exception& error) {
  give_up(attempt, {.error = describe(error)});
}

// A cache that fails or does not answer only means computing.
void Scheduler::look_up(const Attempt& attempt) {
  const auto found = std::make_shared<std::optional<Pieces>>(attempt.work->recall());
  const auto go_on = [this, attempt, found](const std::string& error) {
    error.empty() && *found ? deliver(attempt, {**found}) : advance(attempt, State::Waiting);
  };
  if (*found || !attempt.work->may_be_cached()) return go_on("");
  engine_.cache_reads.run(
      attempt.urgency, [found, work = attempt.work] { *found = work->load(); }, go_on);
}

void Scheduler::wait_for_parts(const Attempt& attempt) {
  std::vector<WorkPtr> parts = attempt.work->next_parts();
  for (const Reduction* reduction : attempt.work->needs().reductions)
    if (!reduction->ready()) parts.push_back(reduction_work(engine_, *reduction));
  if (parts.empty()) return advance(attempt, State::Loading);
  Then then = [this, attempt](const WorkResult& result) {
    result.error.empty() ? advance(attempt, State::Waiting) : give_up(attempt, result);
  };
  for (const WorkPtr& part : parts)
    schedule(part, attempt.urgency, attempt.arrival, std::exchange(then, nullptr));
}

void Scheduler::load_sources(const Attempt& attempt) {
  std::vector<SourceSpan> spans = attempt.work->needs().spans;
  const auto timeout = lazy_deadline(spans);
  engine_.load(std::move(spans), attempt.work, attempt.urgency, attempt.arrival,
               [this, attempt, timeout](const std::string& error) {
                 if (error.empty()) return advance(attempt, State::Queued);
                 WorkResult failure{.error = error};
                 const Moment now = Moment::clock::now();
                 if (timeout && attempt.arrival <= now - *timeout)
                   failure.retry_after = now - *timeout;
                 give_up(attempt, failure);
               });
}

void Scheduler::advance(const Attempt& attempt, State next) {
  std::unique_lock lock(mutex_);
  Pending* pending = pending_of(attempt);
  if (pending == nullptr) return;
  pending->latest.state = next;
  pending->latest.transition = ++transitions_;
  const Attempt following = pending->latest;
  lock.unlock();
  begin(following);
}

void Scheduler::deliver(const Attempt& attempt, const WorkResult& result) {
  std::unique_lock lock(mutex_);
  Pending* pending = pending_of(attempt);
  if (pending == nullptr) return;
  pending->result = result;
  pending->latest.state = State::Storing;
  pending->latest.transition = ++transitions_;
  const Attempt storing = pending->latest;
  const std::vector<Waiter> waiters = std::exchange(pending->waiters, {});
  lock.unlock();
  // The write is queued first, so that an unmount which follows the last read waits for it.
  try {
    attempt.work->keep(result, [this, storing] { forget(storing); });
  } catch (const std::exception&) {
    forget(storing);
  }
  for (const Waiter& waiter : waiters) tell(waiter.then, result);
}

void Scheduler::give_up(const Attempt& attempt, const WorkResult& failure) {
  std::unique_lock lock(mutex_);
  const Pending* pending = pending_of(attempt);
  // The more urgent attempt has a later deadline, and speaks for the waiters.
  if (pending == nullptr || pending->latest.urgency != attempt.urgency) return;
  const auto ended = pending_.extract(attempt.work->key);
  lock.unlock();
  for (Waiter& waiter : ended.mapped().waiters) {
    if (waiter.arrival > failure.retry_after) {
      schedule(attempt.work, waiter.urgency, waiter.arrival, std::move(waiter.then));
    } else {
      tell(waiter.then, failure);
    }
  }
}

void Scheduler::forget(const Attempt& attempt) {
  decltype(pending_)::node_type ended;  // Freed after the lock is released.
  const std::lock_guard lock(mutex_);
  if (pending_of(attempt) != nullptr) ended = pending_.extract(attempt.work->key);
}

}  // namespace graftfs
