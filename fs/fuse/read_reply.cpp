#include "fs/fuse/read_reply.h"

#include <climits>
#include <utility>

#include "fs/fuse/processes.h"

namespace graftfs {

void ReadReply::send(std::span<const ConstBytes> parts) {
  std::vector<iovec> vectors;
  std::vector<std::byte> gathered;
  if (parts.size() < IOV_MAX) {
    for (const ConstBytes& part : parts)
      vectors.push_back({const_cast<std::byte*>(part.data()), part.size()});
  } else {
    for (const ConstBytes& part : parts) gathered.insert(gathered.end(), part.begin(), part.end());
    vectors.push_back({gathered.data(), gathered.size()});
  }
  const std::lock_guard lock(mutex_);
  if (request_ != nullptr)
    fuse_reply_iov(std::exchange(request_, nullptr), vectors.data(),
                   static_cast<int>(vectors.size()));
}

// Given the source itself, libfuse would answer a failed read with a short success.
void ReadReply::send_piped(const File& pipe, uint64_t length) {
  fuse_bufvec data{.count = 1, .buf = {{.size = length, .flags = FUSE_BUF_IS_FD, .fd = pipe.fd()}}};
  const std::lock_guard lock(mutex_);
  if (request_ != nullptr) fuse_reply_data(std::exchange(request_, nullptr), &data, {});
}

void ReadReply::fail() {
  const std::lock_guard lock(mutex_);
  if (request_ != nullptr) fuse_reply_err(std::exchange(request_, nullptr), EIO);
}

bool ReadReply::is_waiting() {
  const std::lock_guard lock(mutex_);
  return request_ != nullptr;
}

// Failing a read of the page cache would turn a harmless signal into SIGBUS under mmap.
void ReadReply::release_if_interrupted() {
  const std::lock_guard lock(mutex_);
  if (request_ != nullptr && fuse_req_interrupted(request_) != 0 &&
      (is_direct_ || is_being_killed(reader_))) {
    fuse_reply_err(std::exchange(request_, nullptr), EINTR);
  }
}

void WaitingReads::add(const std::shared_ptr<ReadReply>& reply) {
  if (!reply->is_waiting()) return;
  const std::lock_guard lock(mutex_);
  replies_.push_back(reply);
}

void WaitingReads::release_interrupted() {
  std::unique_lock lock(mutex_);
  // One that only we still hold was dropped unanswered, and fails as it goes.
  std::erase_if(replies_,
                [](const auto& reply) { return !reply->is_waiting() || reply.use_count() == 1; });
  const std::vector<std::shared_ptr<ReadReply>> waiting = replies_;
  lock.unlock();
  for (const auto& reply : waiting) reply->release_if_interrupted();
}

void WaitingReads::fail_all() {
  const std::lock_guard lock(mutex_);
  for (const auto& reply : replies_) reply->fail();
}

}  // namespace graftfs
