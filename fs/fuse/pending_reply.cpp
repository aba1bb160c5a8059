#include "fs/fuse/pending_reply.h"

#include <algorithm>
#include <climits>

#include "fs/fuse/processes.h"

namespace graftfs {

void PendingReply::send(std::span<const ConstBytes> parts) {
  std::vector<iovec> vectors;
  std::vector<std::byte> gathered;
  if (parts.size() < IOV_MAX) {
    for (const ConstBytes& part : parts)
      vectors.push_back({const_cast<std::byte*>(part.data()), part.size()});
  } else {
    for (const ConstBytes& part : parts) gathered.insert(gathered.end(), part.begin(), part.end());
    vectors.push_back({gathered.data(), gathered.size()});
  }
  answer(fuse_reply_iov, vectors.data(), static_cast<int>(vectors.size()));
}

// Given the source itself, libfuse would answer a failed read with a short success.
void PendingReply::send_piped(const File& pipe, uint64_t length) {
  fuse_bufvec data{.count = 1, .buf = {{.size = length, .flags = FUSE_BUF_IS_FD, .fd = pipe.fd()}}};
  answer(fuse_reply_data, &data, fuse_buf_copy_flags{});
}

bool PendingReply::is_waiting() {
  const std::lock_guard lock(mutex_);
  return request_ != nullptr;
}

// Failing a read of the page cache would turn a harmless signal into SIGBUS under mmap.
void PendingReply::release_if_interrupted() {
  const std::lock_guard lock(mutex_);
  if (request_ != nullptr && fuse_req_interrupted(request_) != 0 &&
      (is_direct_ || is_being_killed(caller_))) {
    fuse_reply_err(std::exchange(request_, nullptr), EINTR);
  }
}

std::shared_ptr<PendingReply> PendingReplies::add(fuse_req_t request, bool is_direct,
                                                  bool is_resent) {
  const std::lock_guard lock(mutex_);
  return replies_.emplace_back(std::make_shared<PendingReply>(request, is_direct, is_resent));
}

// The list is filtered outside the lock, since a reply holds its own mutex while it is sent.
std::vector<std::shared_ptr<PendingReply>> PendingReplies::waiting() {
  std::unique_lock lock(mutex_);
  auto replies = std::exchange(replies_, {});
  lock.unlock();
  std::erase_if(replies,
                [](const auto& reply) { return reply.use_count() == 1 || !reply->is_waiting(); });
  lock.lock();
  replies_.insert(replies_.end(), replies.begin(), replies.end());
  return replies;
}

void PendingReplies::release_interrupted() {
  for (const auto& reply : waiting()) reply->release_if_interrupted();
}

bool PendingReplies::has_resent() {
  return std::ranges::any_of(waiting(), &PendingReply::is_resent);
}

void PendingReplies::fail_all() {
  for (const auto& reply : waiting()) reply->fail();
}

}  // namespace graftfs
