#include "fs/handover/keeper_link.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstring>

namespace graftfs {

KeeperLink::KeeperLink(const File& socket, int shared_id, Role role)
    : socket_(socket),
      shared_(shared_id),
      role_(role),
      ledger_(role == Role::Trial ? Ledger::copy_of(shared_.ledger_memory())
                                  : std::make_unique<Ledger>(shared_.ledger_memory())) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != header().keeper_pid) fail("it is not a child of the mount's keeper");
  if (role != Role::First) {
    inotify_ = fetch(Message::kInotify, "inotify");
  } else if (const int fd = ::inotify_init1(IN_CLOEXEC); fd >= 0) {
    inotify_ = File::adopt(fd, "inotify");
    send_message(socket_, {Message::Kind::Keep, Message::kInotify}, &inotify_);
  }
}

bool KeeperLink::is_copy_outdated() const {
  return !ViewRecords::have_same_views(*ledger_, *Ledger::copy_of(shared_.ledger_memory()));
}

KeeperFacts KeeperLink::facts() const {
  const SharedHeader& shared = header();
  KeeperFacts facts{static_cast<pid_t>(shared.keeper_pid), shared.restarts, shared.can_resend,
                    shared.restarts_requested, shared.restarts_finished};
  facts.changed_under_readers = shared.changed_under_readers;
  const auto& error = shared.restart_error;
  facts.restart_error.assign(error.data(), ::strnlen(error.data(), error.size()));
  return facts;
}

void KeeperLink::tell_ready() const {
  const File program("/proc/self/exe", O_PATH);
  send_message(socket_, {Message::Kind::Ready}, &program);
}

uint64_t KeeperLink::request_restart() const {
  const uint64_t request = ++header().restarts_requested;
  tell(Message::Kind::Restart);
  return request;
}

uint64_t KeeperLink::keep(const File& file) {
  const uint64_t id = leading_bits(random_digest());
  if (role_ != Role::Trial) send_message(socket_, {Message::Kind::Keep, id}, &file);
  return id;
}

File KeeperLink::fetch(uint64_t id, const Path& name) {
  const std::lock_guard lock(fetching_);
  send_message(socket_, {Message::Kind::Fetch, id});
  const std::optional<Message> answer = receive_message(socket_);
  if (!answer || !answer->file) return {};
  return File::adopt(::fcntl(answer->file.fd(), F_DUPFD_CLOEXEC, 0), name);
}

void KeeperLink::drop(uint64_t id) {
  if (may_drop_) send_message(socket_, {Message::Kind::Drop, id});
}

}  // namespace graftfs
