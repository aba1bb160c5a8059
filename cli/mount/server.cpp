
#include <fcntl.h>
#include <sys/prctl.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/process.h"
#include "fs/fuse/server.h"

namespace graftfs {
namespace {

using Role = KeeperLink::Role;

Warming warming_for(const Arguments& arguments) {
  if (arguments.warm) return Warming::EveryView;
  return arguments.command == "run" && !arguments.no_warm ? Warming::SoleView : Warming::None;
}

ServerOptions server_options(const Arguments& arguments, const Path& folder,
                             const std::shared_ptr<KeeperLink>& keeper) {
  const std::shared_ptr<Cache> cache = open_cache(arguments.cache, arguments.cache_size);
  cache->share_locks_with(keeper);
  const auto plan = [arguments, cache, folder](const PlanRequest& request) {
    return plan_to_serve(arguments, cache, folder, request);
  };
  return {folder,          arguments.mount,        cache, arguments.threads, arguments.symlinks,
          arguments.watch, warming_for(arguments), plan};
}

// A command line stays valid in every release, so a successor parses it again. The record also has
// what came from the working folder or a pipe.
void record_launch(Ledger& ledger, const Arguments& arguments, const ServerOptions& options,
                   bool is_in_background) {
  const Target& target = arguments.targets.front();
  ledger.put("launch", Json::array({arguments.words, target.working_folder.native(),
                                    target.piped_recipe ? Json(*target.piped_recipe) : Json(),
                                    options.folder.native(), options.cache->root().native(),
                                    arguments.log_file.value_or("").native(), is_in_background}));
}

Arguments launch_arguments(const Ledger& ledger) {
  std::vector<std::string> words;
  std::string working_folder, folder, cache, log_file;
  Json piped_recipe;
  bool is_in_background = false;
  from_list(ledger.get("launch"), words, working_folder, piped_recipe, folder, cache, log_file,
            is_in_background);
  Target origin{.working_folder = working_folder};
  if (!piped_recipe.is_null()) origin.piped_recipe = piped_recipe.get<std::string>();
  std::optional<Arguments> arguments = parse_arguments(words, &origin);
  if (!arguments) fail("the mount's command line asks for no mount");
  arguments->folder = folder;
  arguments->cache = cache;
  if (is_in_background) log_to_journal();
  try {
    if (!log_file.empty()) arguments->log_file = log_file;
    start_log(*arguments);
  } catch (const Error& error) {
    logger().warn("{}", error.what());  // Readers do not depend on the log.
  }
  return std::move(*arguments);
}

// Only the keeper's header can tell a server to end the mount. Anyone else's signal restarts it.
void serve_until_told(Server& server, const KeeperLink& keeper) {
  for (int signal = 0; signal != SIGTERM && signal != SIGINT;) {
    signal = next_signal().si_signo;
    if (signal == SIGHUP) server.request_reload();
  }
  if (!keeper.header().is_ending) server.leave();
}

void catch_server_signals() { catch_signals({SIGTERM, SIGINT, SIGHUP}); }

// An error is sent to the keeper, which reports it.
int run_server(File socket, const std::function<void(const File&)>& body) {
  ::prctl(PR_SET_NAME, "graftfs-server");
  // It may log to a pipe that is closed, or to a terminal whose foreground is another group.
  for (const int signal : {SIGPIPE, SIGTTOU}) std::signal(signal, SIG_IGN);
  // Never closed, so that the keeper learns of the end only with the exit status.
  static const File& kept = *new File(std::move(socket));
  try {
    body(kept);
    return kExitSuccess;
  } catch (const std::exception& error) {
    send_message(kept, {Message::Kind::Failed, 0, describe(error)});
  }
  return kExitFailure;
}

// It exits without unwinding, since destructors would fail requests that the next server can
// answer.
void start_or_exit(Server& server, const File& socket,
                   const std::optional<std::vector<int>>& inherited = {}) try {
  server.connect();
  if (inherited) leave_terminal(*inherited);
  server.start();
} catch (const std::exception& error) {
  send_message(socket, {Message::Kind::Failed, 0, describe(error)});
  ::_exit(kExitFailure);
}

void try_takeover(const File& socket, int shared_id) {
  for (;;) {
    const auto keeper = std::make_shared<KeeperLink>(socket, shared_id, Role::Trial);
    const Arguments arguments = launch_arguments(keeper->ledger());
    const Server server({}, server_options(arguments, arguments.folder, keeper), keeper);
    try {
      server.check_takeover();
      keeper->tell_ready();
      ::_exit(kExitSuccess);
    } catch (const Error&) {
      // The keeper may have closed the sources of a view that has ended since.
      if (!keeper->is_copy_outdated()) throw;
    }
  }
}

void take_over(const File& socket, int shared_id) {
  const auto keeper = std::make_shared<KeeperLink>(socket, shared_id, Role::Successor);
  const Arguments arguments = launch_arguments(keeper->ledger());
  Server server({}, server_options(arguments, arguments.folder, keeper), keeper);
  catch_server_signals();
  start_or_exit(server, socket);
  logger().info("a new server has taken over {}", arguments.folder.native());
  serve_until_told(server, *keeper);
}

}  // namespace

KeeperOptions keeper_options(const Arguments& arguments, const Path& folder,
                             std::optional<std::vector<int>> inherited) {
  const auto serve = [=, inherited = std::move(inherited)](File given, int shared_id) {
    return run_server(std::move(given), [&](const File& socket) {
      const auto keeper = std::make_shared<KeeperLink>(socket, shared_id, Role::First);
      ServerOptions options = server_options(arguments, folder, keeper);
      Plan plan = options.make_plan({std::make_shared<Journal>(keeper)});
      record_launch(keeper->ledger(), arguments, options, inherited.has_value());
      // Every path is absolute by now, and a working folder would keep its file system busy.
      std::filesystem::current_path("/");
      Server server(std::move(plan), std::move(options), keeper);
      // Until here Ctrl-C ends it with the keeper. From here on the keeper decides.
      catch_server_signals();
      inherited ? ::setsid() : ::setpgid(0, 0);
      keeper->tell(Message::Kind::Planned);
      start_or_exit(server, socket, inherited);
      serve_until_told(server, *keeper);
    });
  };
  return {folder, arguments.mount, serve};
}

std::optional<int> serve_as_successor(const std::vector<std::string>& words) {
  if (words.size() != 3 || (words[0] != kTakeOverRole && words[0] != kTrialRole))
    return std::nullopt;
  return run_server(File::adopt(STDIN_FILENO, "standard input"), [&](const File& socket) {
    std::filesystem::current_path("/");
    (words[0] == kTrialRole ? try_takeover : take_over)(socket, std::stoi(words[1]));
  });
}

void leave_terminal(const std::vector<int>& inherited) {
  ::setsid();
  log_to_journal();
  const File nowhere("/dev/null", O_RDWR);
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::dup2(nowhere.fd(), fd);
  for (const int fd : inherited) ::close(fd);
}

}  // namespace graftfs
