#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "base/log.h"
#include "base/mount_table.h"
#include "base/threads.h"
#include "cli/commands.h"
#include "cli/process.h"
#include "fs/fuse/control.h"

namespace graftfs {
namespace {

// systemd waits for this message from a Type=notify service.
void tell_systemd_ready() {
  const char* path = std::getenv("NOTIFY_SOCKET");
  if (path == nullptr) return;
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = std::string_view(path).copy(address.sun_path, sizeof address.sun_path);
  if (address.sun_path[0] == '@') address.sun_path[0] = '\0';
  constexpr std::string_view kReady = "READY=1";
  const File socket = File::adopt(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), path);
  ::sendto(socket.fd(), kReady.data(), kReady.size(), MSG_NOSIGNAL,
           reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + length);
}

int keep_mount(const Arguments& arguments, const std::optional<std::vector<int>>& inherited,
               const std::function<void()>& on_ready) {
  const Path folder = resolve_mount_point(arguments.folder);
  prepare_mount_point(folder);
  KeeperOptions options = keeper_options(arguments, folder, inherited);
  options.on_unmount = options.on_giving_up = [] { ::kill(::getpid(), SIGTERM); };
  Keeper keeper(std::move(options));
  // A working folder would keep its file system busy.
  std::filesystem::current_path("/");
  catch_signals({SIGTERM, SIGINT, SIGHUP, SIGPIPE});
  keeper.mount();
  on_ready();
  logger().info("serving {} on {}", arguments.targets.front().name, folder.native());
  for (int signal = 0; signal != SIGTERM && signal != SIGINT;) {
    signal = next_signal().si_signo;
    if (signal == SIGHUP) keeper.request_reload();
  }
  return keeper.has_given_up() ? kExitFailure : kExitSuccess;
}

// A pipe or lock that the caller left open would otherwise stay open as long as the mount.
std::vector<int> inherited_descriptors() {
  std::vector<int> inherited;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    if (fd > STDERR_FILENO && ::fcntl(fd, F_GETFD) == 0) inherited.push_back(fd);
  }
  return inherited;
}

}  // namespace

// The fork comes first, since locks and threads do not survive one.
int run_mount(const Arguments& arguments) {
  if (arguments.foreground) return keep_mount(arguments, std::nullopt, tell_systemd_ready);
  const std::vector<int> inherited = inherited_descriptors();
  Pipe ready;
  const pid_t daemon = ::fork();
  if (daemon < 0) fail_to_start("the daemon", errno);
  if (daemon == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGTERM);
    return keep_mount(arguments, inherited, [&] {
      ::prctl(PR_SET_PDEATHSIG, 0);
      leave_terminal(inherited);
      std::ignore = ::write(ready.input.fd(), "+", 1);
    });
  }
  ready.input = File();
  if (char byte = 0; ::read(ready.output.fd(), &byte, 1) == 1) return kExitSuccess;
  int status = 0;
  ::waitpid(daemon, &status, 0);
  if (WIFSIGNALED(status))
    fail("the daemon was ended by signal {} before it mounted", WTERMSIG(status));
  return kExitFailure;
}

}  // namespace graftfs
