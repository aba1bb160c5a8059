#pragma once

#include <unordered_map>

#include "fs/engine/file_reader.h"

namespace graftfs {

// Reads a computed file from memory, from the cache, or by computing chunks, each once however
// many readers wait for it.
class ComputedReader final : public FileReader {
 public:
  explicit ComputedReader(Setup setup);

 private:
  struct Request;

  struct Waiter {
    Moment arrival;
    // Gets the chunk's pieces, or none and an error.
    std::function<void(const std::vector<Piece>& pieces, const std::string& error)> answer;
  };

  // A flight only moves forward. It ends after any stage that finds the pieces or fails.
  enum class Stage : uint8_t { LookingUp, LoadingSources, Reducing, Computing, Storing };

  // One try at a stage. When a reader comes to wait for a prefetch, the stage is tried a second
  // time with more urgency. Whichever try ends first moves the flight on, and the other is void.
  struct Attempt {
    size_t index;
    uint64_t flight;
    Stage stage;
    Urgency urgency;
    Moment arrival;
  };

  // A chunk from when it is wanted until it is in the cache.
  struct Flight {
    Attempt latest;
    bool must_store = false;  // Even if the pieces are found in memory.
    std::vector<Waiter> waiters = {};
    std::vector<Piece> pieces = {};  // While storing.
  };

  void read_range(const Read& read) override;
  uint64_t prefetch(uint64_t offset, uint64_t length) override;
  void on_open() override;
  void on_unfinished(bool wants_backing, const Workers::Task& then) override;

  Engine::PieceKey piece_key(size_t index, size_t slot) const;
  void demand(size_t index, Waiter waiter);
  void store_again(size_t index);

  // These two need `mutex_`.
  std::optional<Attempt> add_flight(size_t index, Urgency urgency, Moment arrival);
  Flight* flight_of(const Attempt& attempt);

  void begin(const Attempt& attempt);
  void advance(const Attempt& attempt, Stage next);
  void look_up(const Attempt& attempt);
  void load_inputs(const Attempt& attempt);
  void reduce(const Attempt& attempt);
  void compute(const Attempt& attempt);
  void deliver(const Attempt& attempt, const std::vector<Piece>& pieces);
  void give_up(const Attempt& attempt, const std::string& error);
  void store(size_t index, const std::vector<Piece>& pieces);

  const ChunkMap& chunks_;
  const uint64_t number_;  // In the engine's piece cache.
  std::mutex mutex_;       // Never held while a stage or a waiter runs.
  std::unordered_map<size_t, Flight> flights_;
  uint64_t last_flight_ = 0;
  std::vector<bool> wanted_;  // Each chunk, since the file was last opened.
};

}  // namespace graftfs
