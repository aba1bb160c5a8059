#include "api/graftfs.h"

#include <spdlog/sinks/base_sink.h>

#include <deque>

#include "api/library_view.h"
#include "api/tensor_memory.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/text.h"

struct graftfs_view : graftfs::LibraryView {
  using LibraryView::LibraryView;
};

namespace graftfs {
namespace {

thread_local std::string last_error, last_message;

// Holds the log until the caller takes it. A callback would come on our threads, and could wait for
// a lock, such as Python's, that a thread holds while it forks.
class Messages final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  static const std::shared_ptr<Messages>& own() {
    static const auto messages = std::make_shared<Messages>();
    return messages;
  }

  const char* take(graftfs_level* level) {
    const std::lock_guard lock(mutex_);
    if (waiting_.empty()) return nullptr;
    if (level != nullptr) *level = waiting_.front().first;
    last_message = std::move(waiting_.front().second);
    waiting_.pop_front();
    return last_message.c_str();
  }

 private:
  void sink_it_(const spdlog::details::log_msg& entry) override {
    constexpr size_t kMostMessages = 1000;
    if (waiting_.size() == kMostMessages) waiting_.pop_front();
    const int level = std::min(entry.level, spdlog::level::warn) - spdlog::level::debug;
    waiting_.emplace_back(static_cast<graftfs_level>(level),
                          printable({entry.payload.data(), entry.payload.size()}));
  }
  void flush_() override {}

  std::deque<std::pair<graftfs_level, std::string>> waiting_;
};

// The mutex is taken only in calls, so a fork finds it free.
std::mutex progress_mutex;
std::string progress_line;

void keep_progress(std::string line) {
  const std::lock_guard lock(progress_mutex);
  progress_line = std::move(line);
}

// No exception may reach a caller in C.
int library_call(const std::function<void()>& action) {
  try {
    const auto no_fork = keep_from_forking();
    action();
    return 0;
  } catch (const std::exception& error) {
    last_error = printable(describe(error));
  }
  return -1;
}

}  // namespace
}  // namespace graftfs

using graftfs::library_call;

// Keeps the library's static objects from being destroyed, since the host may exit while another of
// its threads is in a call.
extern "C" int __wrap___cxa_atexit(void (* /*destroy*/)(void*), void* /*object*/, void* /*owner*/) {
  return 0;
}

const char* graftfs_version() { return GRAFTFS_VERSION; }

const char* graftfs_error() { return graftfs::last_error.c_str(); }

const char* graftfs_next_message(graftfs_level* level) {
  const char* message = nullptr;
  library_call([&] { message = graftfs::Messages::own()->take(level); });
  return message;
}

const char* graftfs_progress() {
  thread_local std::string line;
  library_call([] {
    const std::lock_guard lock(graftfs::progress_mutex);
    line = graftfs::progress_line;
  });
  return line.c_str();
}

graftfs_view* graftfs_open(const char* const* words, size_t count, const char* recipe) {
  using namespace graftfs;
  graftfs_view* view = nullptr;
  library_call([&] {
    static std::once_flag started;
    std::call_once(started, [] {
      logger().sinks() = {Messages::own()};
      logger().set_level(spdlog::level::debug);
      Progress::draw_with(keep_progress);
    });
    Target origin{.working_folder = std::filesystem::current_path()};
    if (recipe != nullptr) origin.piped_recipe = recipe;
    Arguments arguments = parse_open_arguments({words, words + count}, origin);
    // A forked child may plan again from another working folder.
    if (arguments.cache_size != 0) arguments.cache = cache_folder(arguments.cache);
    view = new graftfs_view(std::move(arguments));
  });
  return view;
}

void graftfs_close(graftfs_view* view) {
  library_call([&] { delete view; });
}

const graftfs_tensor* graftfs_tensors(const graftfs_view* view, size_t* count) {
  *count = view->tensors().size();
  return view->tensors().data();
}

const char* graftfs_digest(const graftfs_view* view) { return view->digest().c_str(); }

int graftfs_read(graftfs_view* view, graftfs_part* parts, size_t count) {
  return library_call([&] { view->read({parts, count}); });
}

void graftfs_free(void* data) { graftfs::TensorMemory::own().release(data); }

int graftfs_check(graftfs_view* view) {
  return library_call([&] { view->check(); });
}

int graftfs_write_thin_folder(graftfs_view* view, const char* folder) {
  return library_call([&] { view->write_thin(folder); });
}

uint64_t graftfs_computed_bytes(const graftfs_view* view) {
  uint64_t bytes = 0;
  library_call([&] { bytes = view->computed_bytes(); });
  return bytes;
}
