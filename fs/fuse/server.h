#pragma once

#include "fs/cache/cache.h"
#include "fs/handover/keeper_link.h"
#include "fs/tree/mount_options.h"

namespace graftfs {

// Which views are computed into the cache before anyone reads them.
enum class Warming : uint8_t { None, SoleView, EveryView };

struct ServerOptions {
  Path folder;  // Canonical.
  MountOptions mount;
  std::shared_ptr<Cache> cache;
  unsigned threads = 1;
  bool symlinks = false;
  bool watch = false;
  Warming warming = Warming::None;
  MakePlan make_plan;
};

// Answers the requests of a keeper's mount. It may die at any moment: whatever the kernel has been
// told is in the ledger by then.
class Server {
 public:
  // The first server has a plan, and any other makes its predecessor's views again.
  Server(std::optional<Plan> plan, ServerOptions options, std::shared_ptr<KeeperLink> keeper);
  // Files that are still open fail from here on, unless they are passed through. A reload is
  // abandoned, and the process is expected to end soon.
  ~Server();

  // Throws if a reader could tell this server from the one that has the mount.
  void check_takeover() const;
  // Waits for the mount. If this or start() throws, the process must exit.
  void connect();
  void start();
  void request_reload();
  // Takes no more requests, answers those that it can, and exits.
  [[noreturn]] void leave();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace graftfs
