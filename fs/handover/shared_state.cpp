#include "fs/handover/shared_state.h"

#include <unistd.h>

#include <algorithm>
#include <boost/interprocess/mapped_region.hpp>
#include <boost/interprocess/xsi_shared_memory.hpp>

#include "base/budget.h"
#include "base/error.h"

namespace graftfs {
namespace {

namespace ipc = boost::interprocess;

constexpr uint64_t kHeaderBytes = 64 * kKiB;
static_assert(sizeof(SharedHeader) <= kHeaderBytes);

// Only the pages in use take memory, but all of them count against `ulimit -v`.
uint64_t segment_bytes() { return std::clamp(Machine::own().memory / 16, 16 * kMiB, 256 * kMiB); }

}  // namespace

// System V memory survives exec, and depends on neither /dev/shm nor `ulimit -f`. Linux lets a
// successor attach it even once it is marked for removal.
struct SharedState::Segment {
  ipc::xsi_shared_memory memory;
  ipc::mapped_region region{};
};

SharedState::SharedState() try
    : segment_(new Segment{
          {ipc::create_only, ipc::xsi_key(), segment_bytes(), ipc::permissions(0600)}}) {
  try {
    segment_->region = ipc::mapped_region(segment_->memory, ipc::read_write);
  } catch (...) {
    ipc::xsi_shared_memory::remove(id());
    throw;
  }
  ipc::xsi_shared_memory::remove(id());
  new (segment_->region.get_address()) SharedHeader{.keeper_pid = ::getpid()};
} catch (const ipc::interprocess_exception& error) {
  fail("cannot make shared memory: {}", error.what());
}

SharedState::SharedState(int id) try : segment_(new Segment{{ipc::open_only, id}}) {
  segment_->region = ipc::mapped_region(segment_->memory, ipc::read_write);
  if (header().version != kHandoverVersion)
    fail("the mount's state has version {}, and this graftfs knows only {}", header().version,
         kHandoverVersion);
} catch (const ipc::interprocess_exception& error) {
  fail("cannot attach the keeper's shared memory: {}", error.what());
}

SharedState::~SharedState() = default;

int SharedState::id() const { return segment_->memory.get_shmid(); }

SharedHeader& SharedState::header() const {
  return *static_cast<SharedHeader*>(segment_->region.get_address());
}

Bytes SharedState::ledger_memory() const {
  const ipc::mapped_region& region = segment_->region;
  return Bytes(static_cast<std::byte*>(region.get_address()), region.get_size())
      .subspan(kHeaderBytes);
}

}  // namespace graftfs
