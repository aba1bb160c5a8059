#include "fs/keeper/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/auxv.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "base/log.h"
#include "base/threads.h"
#include "fs/fuse/kernel_mount.h"
#include "fs/handover/shared_state.h"
#include "fs/keeper/server_process.h"

namespace graftfs {
namespace {

using std::chrono::milliseconds;

// This is longer than a server takes to store what it has computed.
constexpr auto kEndingTime = std::chrono::seconds(25);
// A leaving server gets this on top of the time that it waits for its last answers.
constexpr auto kLeavingTime = std::chrono::seconds(2);
constexpr int kKillsWithoutPause = 10;
constexpr int64_t kMostSilentSeconds = 5;

Moment from_now(milliseconds time) { return Moment::clock::now() + time; }

// The path that this process was started by. Its links are followed only at a restart, since an
// upgrade may change them.
Path installed_program() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): as the kernel gives it.
  return std::filesystem::absolute(reinterpret_cast<const char*>(::getauxval(AT_EXECFN)));
}

SharedState shared_state_for(const Path& folder) try { return {}; } catch (const Error& error) {
  throw CannotMount(folder, error.what(), "see kernel.shmmax and kernel.shmmni");
}

}  // namespace

// One thread at a time uses it: the caller's until the mount answers, and then its own. At most one
// server has the mount; the next starts only when that one runs no more code.
class Keeper::State {
 public:
  explicit State(KeeperOptions options) : options_(std::move(options)) {
    std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, no exit status could be had.
    server_ = std::make_unique<ServerProcess>(
        [&](File socket) { return options_.serve(std::move(socket), shared_.id()); });
    await_first(&ServerProcess::has_planned);
  }

  ~State() { end(); }

  void end() {
    if (stop_) stop_->input = File();
    thread_ = {};
  }

  void mount() {
    mount_.emplace(options_.folder, options_.mount);
    header().device = mount_->device();
    if (wants_channel_) hand_over(*server_, Message::kChannel);
    await_first(&ServerProcess::is_ready);
    server_->has_recovered = true;
    stop_.emplace();
    thread_ = start_thread("graftfs-keeper", [this](const std::stop_token&) { supervise(); });
  }

  SharedHeader& header() const { return shared_.header(); }

  std::atomic<bool> has_given_up = false;

 private:
  struct Stopped {};

  struct KeptDescriptor {
    File file;
    pid_t user;  // The last server that kept or fetched it.
  };

  void await_first(bool ServerProcess::*step) {
    attend([&] { return *server_.*step || server_->has_ended(); });
    if (*server_.*step) return;
    if (!server_->failure.empty()) throw Error(server_->failure);
    fail("the server {} before it mounted", server_->fate());
  }

  // A server is killed when the thread that started it ends, so this thread outlives every server.
  void supervise() {
    try {
      for (;;) {
        attend([&] { return server_->has_ended() || wants_restart(); });
        server_->has_ended() ? recover() : restart();
      }
    } catch (const Stopped&) {
      logger().debug("ending the mount");
    } catch (const std::exception& error) {
      logger().error("{}: {}; the mount is ended", options_.folder.native(), describe(error));
      has_given_up = true;
    }
    header().is_ending = true;
    trial_.reset();
    server_->ask_to_end();
    if (has_given_up) mount_->fail_readers();
    mount_.reset();
    if (has_given_up) options_.on_giving_up();
    attend([&] { return server_->has_ended(); }, from_now(kEndingTime));
    server_->end();
  }

  // Readers wait from the first death until a server has answered what was left unanswered. The
  // deadline bounds all of that, however many servers it takes.
  void recover() {
    logger().warn("the server {}", server_->fate());
    require_no_lost_request();
    if (server_->has_recovered) deadline_ = from_now(recovery_time());
    bool takes_installed = false;
    int kills = 0;
    for (milliseconds pause{}; Moment::clock::now() < deadline_;) {
      if (start(takes_installed ? installed_ : program_.proc_path())) return;
      logger().warn("a new server {}", server_->fate());
      if (server_->was_killed() && ++kills < kKillsWithoutPause) continue;
      // An upgrade may have removed the libraries of the program that was running.
      takes_installed = !takes_installed;
      pause = std::min(2 * pause + milliseconds(10), milliseconds(1000));
      attend([] { return false; }, std::min(deadline_, from_now(pause)));
    }
    fail("no server has recovered within {} s", recovery_time().count());
  }

  void require_no_lost_request() const {
    if (!header().can_resend && server_->is_ready && !server_->has_left_in_order())
      fail("the server {}, and this kernel cannot resend its requests", server_->fate());
  }

  // Returns false if the new server ended before it was ready.
  bool start(const Path& program) {
    server_ = spawn(program, kTakeOverRole);
    await_ready(*server_, deadline_);
    return server_->is_ready;
  }

  std::unique_ptr<ServerProcess> spawn(const Path& program, std::string_view role) const {
    return std::make_unique<ServerProcess>(
        program, std::vector<std::string>{installed_, std::string(role),
                                          std::to_string(shared_.id()), options_.folder});
  }

  // A trial must not keep the readers of a dead server waiting.
  void await_ready(ServerProcess& process, Moment deadline) {
    const auto has_outcome = [&] { return process.is_ready || process.has_ended(); };
    while (attend([&] { return has_outcome() || server_->has_ended(); }, deadline) &&
           !has_outcome())
      recover();
    if (has_outcome()) return;
    process.failure = "it did not become ready in time";
    process.end();
  }

  std::chrono::seconds recovery_time() const {
    return header().recovery_time(options_.mount.recovery);
  }

  // Called about once a second. It counts its own calls, not the clock, so that a machine or a
  // container that was suspended as a whole keeps its server.
  void watch_server() {
    server_->end_if_stuck();
    if (header().has_wrong_reader && !std::exchange(has_told_of_reader_, true))
      options_.on_wrong_reader();
    const int64_t beat = header().served_until;
    const bool is_silent =
        std::exchange(last_beat_, beat) == beat && server_->is_ready && !server_->is_leaving;
    silent_seconds_ = is_silent ? silent_seconds_ + 1 : 0;
    // Where the kernel cannot resend, this ends the mount, so the server gets all its time.
    const int64_t most =
        header().can_resend
            ? std::clamp<int64_t>(options_.mount.recovery.count() / 3, 1, kMostSilentSeconds)
            : recovery_time().count();
    if (silent_seconds_ < most || server_->has_ended()) return;
    server_->failure = fmt::format("it has not answered for {} s", silent_seconds_);
    server_->end();
  }

  bool wants_restart() const { return header().restarts_requested != header().restarts_finished; }

  void restart() {
    const uint64_t request = header().restarts_requested;
    const std::string error = replace_server();
    if (!error.empty()) logger().error("restart refused: {}", error);
    auto& text = header().restart_error;
    text[error.copy(text.data(), text.size() - 1)] = '\0';
    header().restarts_finished = request;
  }

  // Returns why the installed program does not serve, if it does not.
  std::string replace_server() {
    const auto refusal = [&](const ServerProcess& process) {
      return fmt::format("{} cannot take over: it {}", installed_.native(), process.fate());
    };
    trial_ = spawn(installed_, kTrialRole);
    await_ready(*trial_, from_now(recovery_time()));
    if (const auto tried = std::move(trial_); !tried->is_ready) return refusal(*tried);

    server_->ask_to_end();
    attend([&] { return server_->has_ended(); }, from_now(recovery_time() + kLeavingTime));
    server_->end();
    require_no_lost_request();
    deadline_ = from_now(recovery_time());
    if (start(installed_)) return "";
    std::string error = refusal(*server_);
    server_->has_recovered = true;  // The program that was running gets the whole time.
    recover();
    return error;
  }

  // Handles the children's messages until `is_reached`. Returns false if the deadline comes first.
  bool attend(const std::function<bool()>& is_reached, Moment deadline = Moment::max()) {
    while (!is_reached()) {
      const auto until = [](Moment time) {
        return std::chrono::ceil<milliseconds>(time - Moment::clock::now()).count();
      };
      const int64_t left = until(deadline);
      std::array<pollfd, 3> watched{
          {{server_->socket().fd(), POLLIN},
           {trial_ ? trial_->socket().fd() : -1, POLLIN},
           {stop_ && !header().is_ending ? stop_->output.fd() : -1, POLLIN}}};
      const int count =
          ::poll(watched.data(), watched.size(),
                 static_cast<int>(std::max<int64_t>(0, std::min(left, until(next_watch_)))));
      if (count == 0 && left <= 0) return false;
      if (Moment::clock::now() >= next_watch_) {
        next_watch_ = from_now(std::chrono::seconds(1));
        watch_server();
        if (server_->has_ended()) watched[0].revents = 0;
      }
      if (watched[2].revents != 0) throw Stopped();
      // The server comes first, so that a trial finds every file that the ledger names.
      if (watched[0].revents != 0) {
        hear(*server_);
      } else if (watched[1].revents != 0) {
        hear(*trial_);
      }
    }
    return true;
  }

  void hear(ServerProcess& from) {
    using enum Message::Kind;
    std::optional<Message> message = receive_message(from.socket());
    if (!message) return from.end();
    switch (message->kind) {
      case Keep:
        if (!message->file)
          logger().warn("cannot hold a file for a new server; raise `ulimit -Hn`");
        kept_[message->id] = {std::move(message->file), from.pid()};
        break;
      case Fetch:
        hand_over(from, message->id);
        break;
      case Drop:
        kept_.erase(message->id);
        break;
      case Planned:
        from.has_planned = true;
        break;
      case Ready:
        from.is_ready = true;
        if (&from != server_.get()) break;
        program_ = std::move(message->file);
        std::erase_if(kept_, [&](const auto& entry) { return entry.second.user != from.pid(); });
        break;
      case Recovered:
        from.has_recovered = true;
        break;
      case Restart:
        break;
      case Unmounted:
        if (!header().is_ending) options_.on_unmount();
        break;
      case Failed:
        from.failure = std::move(message->text);
        break;
      case CannotRun:
        from.failure = std::generic_category().message(static_cast<int>(message->id));
        break;
    }
  }

  void hand_over(const ServerProcess& to, uint64_t id) {
    const File* file = nullptr;
    if (id == Message::kChannel) {
      if ((wants_channel_ = !mount_)) return;
      file = &mount_->channel();
    } else if (const auto found = kept_.find(id); found != kept_.end()) {
      file = &found->second.file;
      if (&to == server_.get()) found->second.user = to.pid();
    }
    send_message(to.socket(), {Message::Kind::Keep, id}, file);
  }

  const KeeperOptions options_;
  const Path installed_ = installed_program();
  const SharedState shared_ = shared_state_for(options_.folder);
  std::optional<KernelMount> mount_;
  bool wants_channel_ = false;  // The first server has asked before the mount was made.
  std::map<uint64_t, KeptDescriptor> kept_;
  File program_;  // What the last ready server ran, whatever has been installed since.
  std::unique_ptr<ServerProcess> server_, trial_;
  Moment deadline_, next_watch_ = from_now(std::chrono::seconds(1));
  int64_t last_beat_ = 0, silent_seconds_ = 0;
  bool has_told_of_reader_ = false;
  std::optional<Pipe> stop_;  // Its input closes to end the mount.
  std::jthread thread_;
};

Keeper::Keeper(KeeperOptions options) : state_(std::make_unique<State>(std::move(options))) {}

Keeper::~Keeper() = default;

void Keeper::mount() { state_->mount(); }

void Keeper::request_reload() { ++state_->header().reloads_requested; }

void Keeper::end() { state_->end(); }

bool Keeper::has_given_up() const { return state_->has_given_up; }

bool Keeper::has_changed_under_reader() const { return state_->header().changed_under_readers > 0; }

}  // namespace graftfs
