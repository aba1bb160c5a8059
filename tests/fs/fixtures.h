#pragma once

// What the tests of the engine share. None of them mounts, and none depends on how long a step
// takes: latches decide the order, and deadlines are passed by giving expire() a later time.

#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <cstring>
#include <future>

#include "fs/engine/file_reader.h"
#include "overlay/source/local/local_file.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {

using std::chrono_literals::operator""s;

template <typename T>
T soon(std::promise<T>& promise) {
  std::future<T> future = promise.get_future();
  if (future.wait_for(60s) != std::future_status::ready) fail("no answer");
  return future.get();
}

inline void settle(Workers& workers) {
  ASSERT_TRUE(workers.wait_until_idle(Moment::clock::now() + 60s));
}

// The error, or the first piece as text. A second answer fails the test.
struct Answer : std::promise<std::string> {
  void give(const std::string& text) { EXPECT_NO_THROW(set_value(text)); }

  IoQueue::Then then() {
    return [this](const std::string& error) { give(error); };
  }
  Scheduler::Then result() {
    return [this](const WorkResult& got) {
      give(got.pieces.empty() ? got.error : std::string(text_of(got.pieces[0]->bytes())));
    };
  }
};

class TemporaryFolder {
 public:
  TemporaryFolder() { std::filesystem::create_directories(path); }
  ~TemporaryFolder() { std::filesystem::remove_all(path); }

  const Path path = std::filesystem::temp_directory_path() / ("graftfs-" + to_hex(random_digest()));
};

inline std::shared_ptr<Cache> no_cache() { return std::make_shared<Cache>("", 0); }

// Bytes that differ from place to place, and are never zero.
inline std::string pattern(size_t size) {
  std::string bytes(size, '\0');
  for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(1 + i % 251);
  return bytes;
}

// A job that copies its input in chunks of 512 KiB, and calls `on_pass` as it goes.
inline DataPtr computed_copy(
    const DataPtr& input, const std::function<void()>& on_pass = [] {},
    std::vector<ReductionPtr> reductions = {}) {
  const auto kernel = [on_pass](const Pass& pass) {
    on_pass();
    std::memcpy(pass.out[0].data(), pass.in[0].data(), pass.in[0].size());
    return true;
  };
  return make_job({"copy",
                   "test",
                   input->size(),
                   {{input, 1}},
                   {{input->size(), 1}},
                   kernel,
                   std::move(reductions)})
      .front();
}

inline NamedTensor bytes_tensor(std::string name, const DataPtr& data) {
  return {std::move(name), Tensor(Dtype::U8, {data->size()}, data)};
}

inline PlacedTensor placed_at(uint64_t offset, const DataPtr& data) {
  return {std::make_shared<NamedTensor>(bytes_tensor(std::to_string(offset), data)), offset};
}

inline ViewFilePtr file_of(const DataPtr& data) {
  return tensor_file("file", packed_contents("header", bytes_tensor("t", data)));
}

// Its value is the numbers of its parts, in the order that they were combined.
class PartOrder final : public Reduction {
 public:
  PartOrder(
      const DataPtr& input, uint64_t parts,
      std::function<void(uint64_t part)> on_part = [](uint64_t) {})
      : Reduction("part order", {{input, input->size() / parts}}, parts * sizeof(float)),
        on_part_(std::move(on_part)) {}

  void combine(Totals& totals, const Summary& next) const override { totals.push_back(next[0]); }
  std::vector<float> conclude(const Totals& totals) const override {
    return {totals.begin(), totals.end()};
  }

  std::vector<float> order() const {
    std::vector<float> parts(part_count());
    std::memcpy(parts.data(), value().data(), value().size());
    return parts;
  }

 private:
  Summary summarize_range(const Data& input, ByteRange range) const override {
    const uint64_t part = range.offset / range.length;
    std::byte first{};
    input.read(range.offset, {&first, 1});
    on_part_(part);
    return {static_cast<float>(part)};
  }

  std::function<void(uint64_t)> on_part_;
};

inline std::shared_ptr<FileReader> reader_of(Engine& engine, const ViewFilePtr& file) {
  return FileReader::create({engine, file, std::make_shared<ReadStats>(), "file", true});
}

// The bytes, or "failed".
inline std::string read_through(FileReader& reader, uint64_t offset, uint64_t length) {
  struct TextReply final : Reply, Answer {
    void send(std::span<const ConstBytes> parts) override {
      std::string text;
      for (const ConstBytes& part : parts) text += text_of(part);
      give(text);
    }
    void send_piped(const File& pipe, uint64_t size) override {
      std::string text(size, '\0');
      text.resize(::read(pipe.fd(), text.data(), size));
      give(text);
    }
    void fail() override { give("failed"); }
  };
  const auto reply = std::make_shared<TextReply>();
  reader.read(offset, length, reply);
  return soon(*reply);
}

}  // namespace graftfs
