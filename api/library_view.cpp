#include "api/library_view.h"

#include <pthread.h>

#include "api/tensor_memory.h"
#include "base/text.h"
#include "fs/batch/thin.h"

namespace graftfs {
namespace {

struct ForkGate {
  std::mutex entrance;  // A fork holds it throughout, so that new calls cannot starve it.
  std::shared_mutex calls;
  std::mutex views_mutex;  // Taken only in calls, so a fork needs none.
  std::set<LibraryView*> views;
};

ForkGate& fork_gate() {
  static ForkGate& gate = *new ForkGate;
  return gate;
}

void prepare_fork() {
  ForkGate& gate = fork_gate();
  gate.entrance.lock();
  const std::lock_guard no_calls(gate.calls);
  for (LibraryView* view : gate.views) view->before_fork();
  TensorMemory::own().mutex.lock();
}

void end_fork() {
  TensorMemory::own().mutex.unlock();
  fork_gate().entrance.unlock();
}

void end_fork_in_child() {
  for (LibraryView* view : fork_gate().views) view->after_fork_in_child();
  end_fork();
}

// Registered as the library is loaded, since a fork could otherwise come in the middle of it.
[[maybe_unused]] const int kForkHandlers =
    ::pthread_atfork(prepare_fork, end_fork, end_fork_in_child);

OpenOptions library_options(const Arguments& arguments, bool warns) {
  OpenOptions options = open_options(arguments);
  options.needs_one_view = true;
  if (!warns) options.warn = [](const std::string&) {};
  return options;
}

}  // namespace

std::shared_lock<std::shared_mutex> keep_from_forking() {
  const std::lock_guard entering(fork_gate().entrance);
  return std::shared_lock(fork_gate().calls);
}

LibraryView::Opened::Opened(const Arguments& arguments, bool warns)
    : target(arguments.targets.front(), open_cache(arguments.cache, arguments.cache_size),
             library_options(arguments, warns)),
      reader(target.plan().views.front(), target.cache(), arguments.store) {}

LibraryView::LibraryView(Arguments arguments)
    : arguments_(std::move(arguments)), opened_(std::make_unique<Opened>(arguments_, true)) {
  digest_ = to_hex(opened_->reader.digest());
  tensors_.reserve(opened_->reader.entries().size());
  for (const TensorReader::Entry& entry : opened_->reader.entries()) {
    const std::string& name = entry.placed.name();
    if (name.find('\0') != std::string::npos)
      fail("the name of the tensor '{}' has a null character; rename it", name);
    const Tensor& tensor = entry.placed.tensor();
    const Data::Traits& traits = tensor.data()->traits();
    tensors_.push_back({name.c_str(), dtype_name(tensor.dtype()).data(), tensor.shape().data(),
                        tensor.shape().size(), traits.size, entry.group, traits.computed ? 1 : 0});
  }
  TensorMemory::own().add_view();
  const std::lock_guard lock(fork_gate().views_mutex);
  fork_gate().views.insert(this);
}

LibraryView::~LibraryView() {
  TensorMemory::own().remove_view();
  const std::lock_guard lock(fork_gate().views_mutex);
  fork_gate().views.erase(this);
}

void LibraryView::before_fork() {
  if (opened_) opened_->target.end_engine();
}

// The child shares its parent's locks of the cache, watches and connections, which it must neither
// use nor end. So it keeps that plan for ever, only for the names in `tensors_`.
void LibraryView::after_fork_in_child() { std::ignore = opened_.release(); }

LibraryView::Opened& LibraryView::opened() {
  const std::lock_guard lock(mutex_);
  if (opened_) return *opened_;
  auto again = std::make_unique<Opened>(arguments_, false);
  if (to_hex(again->reader.digest()) != digest_)
    fail("the recipe or a source has changed since the parent of this process opened the view");
  return *(opened_ = std::move(again));
}

Engine& LibraryView::engine() {
  OpenTarget& target = opened().target;
  const std::lock_guard lock(mutex_);
  return target.engine(arguments_.store ? Purpose::Warm : Purpose::Read);
}

uint64_t LibraryView::computed_bytes() const {
  const std::lock_guard lock(mutex_);
  return opened_ ? opened_->reader.computed_bytes() : 0;
}

void LibraryView::read(std::span<graftfs_part> parts) {
  TensorReader& reader = opened().reader;
  TensorMemory& memory = TensorMemory::own();
  std::vector<TensorReader::Request> requests;
  requests.reserve(parts.size());
  try {
    for (const graftfs_part& part : parts) {
      if (part.tensor >= tensors_.size())
        fail("there is no tensor {}, since the view has {}", part.tensor, tensors_.size());
      const graftfs_tensor& whole = tensors_[part.tensor];
      if (part.offset > whole.size || part.size > whole.size - part.offset)
        fail("tensor '{}': {} bytes at {} do not lie within its {}", whole.name, part.size,
             part.offset, whole.size);
      TensorReader::Request request{part.tensor, part.offset};
      if (part.data != nullptr) {
        request.out = {static_cast<std::byte*>(part.data), part.size};
      } else {
        const TensorReader::Entry& entry = reader.entries()[part.tensor];
        const Tensor& tensor = entry.placed.tensor();
        if (!entry.has_chunks)
          request.out = memory.map(*tensor.data(), {part.offset, part.size},
                                   is_block_type(tensor.dtype()) ? 1 : dtype_width(tensor.dtype()));
        request.is_mapped = !request.out.empty();
        if (!request.is_mapped) request.out = memory.allocate(part.size);
      }
      requests.push_back(request);
    }
    reader.read(engine(), requests);
  } catch (...) {
    for (size_t i = 0; i < requests.size(); ++i)
      if (parts[i].data == nullptr) memory.release(requests[i].out.data());
    throw;
  }
  for (size_t i = 0; i < parts.size(); ++i) parts[i].data = requests[i].out.data();
}

void LibraryView::write_thin(const Path& folder) { write_thin_folder(opened().target, folder); }

}  // namespace graftfs
