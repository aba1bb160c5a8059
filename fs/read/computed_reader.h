#pragma once

#include <unordered_map>

#include "fs/read/file_reader.h"
#include "fs/read/write_queue.h"

namespace graftfs {

// Reads a computed file from memory, from the cache, or by computing chunks, each once however
// many readers wait for it.
class ComputedReader final : public FileReader {
 public:
  explicit ComputedReader(Setup setup);

  void on_open() override;

 private:
  struct Request;
  // Gets the chunk's pieces, or none and an error.
  using Waiter = std::function<void(const std::vector<Piece>& pieces, const std::string& error)>;

  // A chunk from when it is wanted until it is in the cache.
  struct Flight {
    std::vector<Waiter> waiters;
    std::vector<Piece> pieces;
    bool demanded = false, started = false;
  };

  void read_range(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply) override;
  uint64_t prefetch(uint64_t offset, uint64_t length) override;

  Piece find_piece(size_t index, size_t slot);
  void demand(size_t index, Waiter waiter);
  void enqueue(size_t index, Urgency urgency);
  void start(size_t index, Urgency urgency);
  void compute(size_t index);
  void land(size_t index, const std::vector<Piece>& pieces, const std::string& error, bool is_new);

  const ChunkMap& chunks_;
  const uint64_t number_;  // In the engine's piece cache.
  WriteQueue writes_;
  std::mutex mutex_;
  std::unordered_map<size_t, Flight> flights_;
  std::vector<bool> wanted_;  // Each chunk, since the file was last opened.
};

}  // namespace graftfs
