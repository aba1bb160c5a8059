#pragma once

#include <mutex>

#include "fs/handover/message.h"
#include "fs/handover/shared_state.h"
#include "fs/tree/status.h"

namespace graftfs {

// A server's side of its keeper. Thread-safe.
class KeeperLink final : public FileKeeper {
 public:
  enum class Role : uint8_t {
    First,
    Successor,
    Trial  // It only finds out whether it could take over, and changes nothing.
  };

  KeeperLink(const File& socket, int shared_id, Role role);

  Role role() const { return role_; }
  SharedHeader& header() const { return shared_.header(); }
  // A server on trial gets a copy.
  Ledger& ledger() const { return *ledger_; }
  // Whether views have been offered or replaced since that copy was made.
  bool is_copy_outdated() const;
  KeeperFacts facts() const;

  void tell(Message::Kind kind) const { send_message(socket_, {kind}); }
  // The keeper then drops what this process has neither kept nor fetched.
  void tell_ready() const;
  // Returns the request's number.
  uint64_t request_restart() const;
  void allow_drops() { may_drop_ = true; }

  uint64_t keep(const File& file) override;
  File fetch(uint64_t id, const Path& name) override;
  void drop(uint64_t id) override;
  bool may_drop() const override { return may_drop_; }
  const File& inotify() const override { return inotify_; }

 private:
  const File& socket_;
  const SharedState shared_;
  const Role role_;
  const std::unique_ptr<Ledger> ledger_;
  std::mutex fetching_;  // So that each thread gets its own answer.
  File inotify_;
  std::atomic<bool> may_drop_ = false;
};

}  // namespace graftfs
