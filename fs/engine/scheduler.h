#pragma once

#include <map>

#include "fs/engine/work.h"

namespace graftfs {

// Takes work through the engine's threads, each key once however many wait for it. All computation
// for mount, export, warm and diff starts here. Thread-safe, and no call waits.
class Scheduler {
 public:
  // Called once, from any thread, unless the engine stops first. It must not wait.
  using Then = std::function<void(const WorkResult&)>;

  // Callers that will wait for any download give this as their arrival.
  static constexpr Moment kNoDeadline = Moment::max();

  explicit Scheduler(Engine& engine) : engine_(engine) {}

  // A lazy download's deadline counts from `arrival`. `then` may be null.
  void schedule(const WorkPtr& work, Urgency urgency, Moment arrival, Then then);

 private:
  //   state      runs on                    then
  //   LookingUp  a cache thread             Storing if the result is found, else Waiting
  //   Waiting    no thread                  Waiting again each time that the first of its parts
  //                                         and reductions is done; Loading when none is left
  //   Loading    disk and network threads   Queued, once its sources are in the page cache
  //   Queued     no thread                  Computing, when a compute thread is free
  //   Computing  a compute thread           Storing
  //   Storing    a write-behind thread      it is forgotten; its waiters have had their answer
  //
  // A failure before Storing goes to the waiters and is forgotten, so a later call tries again.
  enum class State : uint8_t { LookingUp, Waiting, Loading, Queued, Computing, Storing };

  // One try at a state. When a demand comes to wait for a prefetch, the state is tried a second
  // time with more urgency. The try that ends first makes the transition, which voids the other.
  struct Attempt {
    WorkPtr work;
    State state;
    uint64_t transition;  // The number of the transition that entered this state.
    Urgency urgency;
    Moment arrival;
  };

  struct Waiter {
    Urgency urgency;
    Moment arrival;
    Then then;
  };

  struct Pending {
    Attempt latest;
    std::vector<Waiter> waiters = {};
    WorkResult result = {};  // While Storing.
  };

  // Null if the attempt is void. Needs `mutex_`.
  Pending* pending_of(const Attempt& attempt);

  void begin(const Attempt& attempt);
  void look_up(const Attempt& attempt);
  void wait_for_parts(const Attempt& attempt);
  void load_sources(const Attempt& attempt);

  // The transitions.
  void advance(const Attempt& attempt, State next);
  void deliver(const Attempt& attempt, const WorkResult& result);
  void give_up(const Attempt& attempt, const WorkResult& failure);
  void forget(const Attempt& attempt);

  Engine& engine_;
  std::mutex mutex_;  // Never held while work or a waiter runs, or is destroyed.
  std::map<Work::Key, Pending> pending_;
  uint64_t transitions_ = 0;
};

}  // namespace graftfs
