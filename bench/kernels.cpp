// Times memcpy and each kernel on one thread. Kernel rates count bytes of BF16.
//
//   kernel_bench [--benchmark_...] [WEIGHT]
//
// WEIGHT holds raw BF16 in rows of 4096. Without it, the weight is random.

#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "codec/arithmetic.h"
#include "codec/decode.h"
#include "codec/ggml.h"
#include "codec/lora.h"
#include "codec/scheme.h"
#include "codec/strided.h"
#include "tests/libggml.h"

namespace graftfs {
namespace {

constexpr Dtype kDtype = Dtype::BF16;
constexpr uint64_t kColumns = 4096;
constexpr uint64_t kRowBytes = kColumns * 2;
constexpr uint64_t kBlockSide = 128;
constexpr uint64_t kPassBytes = 256 * kKiB;  // What a mount computes at a time.
constexpr uint64_t kLoraRank = 16;

using Block = std::vector<std::byte>;
using Importances = std::vector<float>;

std::vector<float> random_values(size_t count) {
  std::vector<float> values(count);
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

// A few columns of a real weight matter hundreds of times more than most.
Importances random_importances() {
  Importances importances = random_values(kColumns);
  for (float& importance : importances) importance = std::exp(75 * importance);
  return importances;
}

Block random_weight() {
  const std::vector<float> values = random_values(2048 * kColumns);
  Block weight(values.size() * 2);
  if (!narrow(values, kDtype, weight)) fail("the random weight is not finite");
  return weight;
}

Block read_weight(const char* path) {
  Block weight(std::filesystem::file_size(path));
  std::ifstream file(path, std::ios::binary);
  file.read(reinterpret_cast<char*>(weight.data()), std::ssize(weight));
  if (!file || weight.empty() || weight.size() % (kBlockSide * kRowBytes) != 0)
    fail("{}: expected a multiple of {} rows of {} BF16 values", path, kBlockSide, kColumns);
  return weight;
}

// Repeats `work`, which handles `bytes` bytes and says whether it succeeded.
void measure(benchmark::State& state, uint64_t bytes, const auto& work) {
  for ([[maybe_unused]] auto iteration : state) {
    if (!work()) return state.SkipWithError("a value is not finite");
    benchmark::ClobberMemory();
  }
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(bytes));
}

class QuantizedWeight {
 public:
  QuantizedWeight(std::string_view scheme, ConstBytes weight)
      : scheme_(make_scheme(scheme)),
        weight_(weight),
        shape_{weight.size() / kRowBytes, kColumns},
        layout_(scheme_->parts(kDtype, shape_)) {
    for (const SchemePart& part : layout_) parts_.emplace_back(byte_size(part.dtype, part.shape));
  }

  bool encode(const Importances& importances = {}) {
    const bool shares = scheme_->facts().needs_shared_magnitude;
    const float magnitude = shares ? largest_magnitude(kDtype, weight_) : 0;
    const uint64_t unit_bytes = scheme_->unit_elements(shape_) * 2;
    const uint64_t units = ceil_div(kPassBytes, unit_bytes);
    std::vector<Bytes> out(parts_.size());
    for (uint64_t first = 0; first * unit_bytes < weight_.size(); first += units) {
      for (size_t i = 0; i < out.size(); ++i) {
        const uint64_t size = layout_[i].unit_bytes;
        const Bytes rest = Bytes(parts_[i]).subspan(std::min(first * size, parts_[i].size()));
        out[i] = rest.first(std::min(units * size, rest.size()));
      }
      const ConstBytes values = weight_.subspan(first * unit_bytes, units * unit_bytes);
      if (!scheme_->encode({kDtype, shape_, values, magnitude, importances}, out)) return false;
    }
    return true;
  }

  // In bands of rows, since each band of fp8-block has its own row of scales.
  bool decode_to(Bytes out) const {
    const Encoding format = encoding();
    const uint64_t bands = shape_[0] / kBlockSide;
    for (uint64_t band = 0; band < bands; ++band) {
      const auto cut = [&](auto all) {
        return all.subspan(all.size() / bands * band, all.size() / bands);
      };
      DecodeRun run{kColumns, cut(ConstBytes(parts_[0])), cut(ConstBytes(parts_[1]))};
      if (format.kind == CodeKind::MlxAffine) run.offsets = cut(ConstBytes(parts_[2]));
      if (format.global != GlobalScale::None)
        std::memcpy(&run.global_scale, parts_[2].data(), sizeof run.global_scale);
      if (!decode(format, run, kDtype, cut(out))) return false;
    }
    return true;
  }

  // As for gpt-oss, whose plain weight is the transpose of what its codes hold.
  bool decode_transposed_to(Bytes out) const {
    constexpr uint64_t kTileRows = 64;
    const Encoding format = encoding();
    const uint64_t rows = shape_[0];
    Block tile(kTileRows * kRowBytes);
    for (uint64_t row = 0; row < rows; row += kTileRows) {
      const auto cut = [&](ConstBytes all) {
        return all.subspan(all.size() / rows * row, all.size() / rows * kTileRows);
      };
      if (!decode(format, {kColumns, cut(parts_[0]), cut(parts_[1])}, kDtype, tile)) return false;
      copy_strided({{kTileRows, kRowBytes, 2}, {kColumns, 2, rows * 2}}, 2, tile,
                   out.subspan(row * 2));
    }
    return true;
  }

 private:
  Encoding encoding() const {
    const Scheme::Facts& facts = scheme_->facts();
    Encoding format{CodeKind::Offset, facts.bits, kColumns / layout_[1].shape[1], kDtype, kDtype};
    if (facts.name.starts_with("mlx-q")) format.kind = CodeKind::MlxAffine;
    if (facts.name.find("fp8") != std::string::npos) format.kind = CodeKind::E4M3;
    if (facts.name.ends_with("fp4")) format.kind = CodeKind::E2M1;
    if (layout_[1].dtype != kDtype)
      format.scale_dtype = facts.name.ends_with("nvfp4") ? Dtype::F8_E4M3 : Dtype::F8_E8M0;
    if (facts.needs_shared_magnitude) format.global = GlobalScale::Divides;
    return format;
  }

  std::shared_ptr<const Scheme> scheme_;
  ConstBytes weight_;
  Shape shape_;
  std::vector<SchemePart> layout_;
  std::vector<Block> parts_;
};

void time_memcpy(benchmark::State& state) {
  const Block from(512 * kMiB, std::byte{1});  // Well beyond any cache.
  Block to(from.size());
  measure(state, from.size(), [&] {
    benchmark::DoNotOptimize(std::memcpy(to.data(), from.data(), from.size()));
    return true;
  });
}

void time_quantize(benchmark::State& state, std::string_view scheme, ConstBytes weight,
                   const Importances& importances) {
  QuantizedWeight quantized(scheme, weight);
  measure(state, weight.size(), [&] { return quantized.encode(importances); });
}

void time_decode(benchmark::State& state, std::string_view scheme, ConstBytes weight,
                 bool transposed) {
  QuantizedWeight quantized(scheme, weight);
  if (!quantized.encode()) return state.SkipWithError("a value is not finite");
  Block out(weight.size());
  measure(state, weight.size(), [&] {
    return transposed ? quantized.decode_transposed_to(out) : quantized.decode_to(out);
  });
}

// As a view decodes these forms: a band of codes is transposed where it has to be, and then
// decoded.
void time_download(benchmark::State& state, std::string_view form, ConstBytes weight) {
  const uint64_t rows = weight.size() / kRowBytes, pass_rows = kPassBytes / kRowBytes;
  const bool is_nf4 = form == "nf4", is_int8 = form == "bitsandbytes-int8";
  const Encoding encoding =
      is_nf4 ? Encoding{CodeKind::Table, 4, 64, Dtype::F32, kDtype}
      : is_int8
          ? Encoding{CodeKind::Over127, 8, kColumns, Dtype::F32, Dtype::F32}
          : Encoding{CodeKind::Offset, form == "gptq-int3" ? 3U : 4U, 128, Dtype::F16, Dtype::F16};
  const uint64_t row_bytes = kColumns * encoding.bits / 8, words = row_bytes / 4;
  const ConstBytes stored = weight.first(rows * row_bytes);
  const Block scales(pass_rows * kColumns / encoding.group_size * dtype_width(encoding.scale_dtype),
                     std::byte{0x30});
  const std::vector<float> table(16, 0.5F);
  std::vector<uint32_t> group_of(form == "gptq-desc-act" ? kColumns : 0);
  for (size_t i = 0; i < group_of.size(); ++i) group_of[i] = static_cast<uint32_t>(i * 7 % 32);
  Block turned(stored.size()), nibbles(pass_rows * row_bytes), out(weight.size());
  measure(state, weight.size(), [&] {
    if (form.starts_with("gptq"))
      copy_strided({{words, rows * 4, 4}, {rows, 4, row_bytes}}, 4, stored, turned);
    if (form == "awq")
      copy_strided({{words, rows * 4, 4}, {8, rows / 2, row_bytes}, {rows / 8, 4, 8 * row_bytes}},
                   4, stored, turned);
    for (uint64_t row = 0; row < rows; row += pass_rows) {
      DecodeRun run{.columns = kColumns, .scales = scales, .table = table, .group_of = group_of};
      run.codes = (is_nf4 || is_int8 ? stored : ConstBytes(turned))
                      .subspan(row * row_bytes, nibbles.size());
      if (!is_nf4 && !is_int8) run.offsets = scales;
      if (form == "awq")
        transpose_nibbles(std::exchange(run.codes, nibbles), words, Towards::Rows, nibbles);
      if (!decode(encoding, run, kDtype, Bytes(out).subspan(row * kRowBytes, kPassBytes)))
        return false;
    }
    return true;
  });
}

void time_lora(benchmark::State& state, ConstBytes weight) {
  const PackedFactor right(random_values(kLoraRank * kColumns), kLoraRank);
  const std::vector<float> left = random_values(kLoraRank * weight.size() / kRowBytes);
  constexpr uint64_t kBand = kLoraRank * kPassBytes / kRowBytes;
  Block out(weight.size());
  measure(state, weight.size(), [&] {
    for (uint64_t pass = 0; pass < weight.size() / kPassBytes; ++pass) {
      const LowRankUpdate update{std::span(left).subspan(pass * kBand, kBand), right, 2};
      if (!add_low_rank(update, kDtype, weight.subspan(pass * kPassBytes), kDtype,
                        Bytes(out).subspan(pass * kPassBytes), kColumns))
        return false;
    }
    return true;
  });
}

void time_blocks(benchmark::State& state, Dtype dtype, ConstBytes weight,
                 const Importances& importances) {
  const uint64_t pass_out = byte_size(dtype, {kPassBytes / 2});
  Block out(byte_size(dtype, {weight.size() / 2}));
  measure(state, weight.size(), [&] {
    for (uint64_t pass = 0; pass < weight.size() / kPassBytes; ++pass) {
      if (!encode_blocks(kDtype, weight.subspan(pass * kPassBytes, kPassBytes), dtype,
                         Bytes(out).subspan(pass * pass_out, pass_out), importances))
        return false;
    }
    return true;
  });
}

// ggml's time leaves out the widening. Its searches are so slow that some rows must do.
void time_libggml(benchmark::State& state, Dtype dtype, ConstBytes weight,
                  const Importances& importances) {
  weight = weight.first(kBlockSide * kRowBytes);
  const Libggml ggml;
  if (!ggml.is_there()) return state.SkipWithError(::dlerror());
  std::vector<float> values(weight.size() / 2);
  widen(kDtype, weight, values);
  measure(state, weight.size(), [&] { return !ggml.quantize(dtype, values, importances).empty(); });
}

// graftfs has no encoder for some of these types, so ggml makes the blocks.
void time_block_values(benchmark::State& state, Dtype dtype, ConstBytes weight, bool by_ggml) {
  const Libggml ggml;
  if (!ggml.is_there()) return state.SkipWithError(::dlerror());
  std::vector<float> values(weight.size() / 2);
  widen(kDtype, weight, values);
  Block blocks(byte_size(dtype, {values.size()})), out(weight.size());
  if (!can_encode_blocks(dtype))
    blocks = ggml.quantize(dtype, values);
  else if (!encode_blocks(kDtype, weight, dtype, blocks))
    return state.SkipWithError("a value is not finite");
  measure(state, weight.size(), [&] {
    if (by_ggml) ggml.dequantize(dtype, blocks, values);
    return by_ggml || decode_blocks(dtype, blocks, kDtype, out);
  });
}

// kernel_rates.py pairs each name with a reference of the same name.
void register_benchmarks(ConstBytes weight) {
  using benchmark::RegisterBenchmark;
  RegisterBenchmark("memcpy", time_memcpy);
  const Importances none, importances = random_importances();
  for (const std::string_view scheme : scheme_names()) {
    const SchemeEntry& entry = find_scheme(scheme);
    if (entry.family == SchemeFamily::Ggml) continue;
    const auto named = [scheme](const char* side) { return fmt::format("{}/{}", side, scheme); };
    RegisterBenchmark(named("quantize").c_str(), time_quantize, scheme, weight, none);
    if (entry.takes_importances)
      RegisterBenchmark(named("imatrix").c_str(), time_quantize, scheme, weight, importances);
    RegisterBenchmark(named("decode").c_str(), time_decode, scheme, weight, false);
  }
  for (const char* form :
       {"gptq-int4", "gptq-int3", "gptq-desc-act", "awq", "nf4", "bitsandbytes-int8"})
    RegisterBenchmark(fmt::format("decode/{}", form).c_str(), time_download, form, weight);
  RegisterBenchmark("decode/gpt-oss", time_decode, "mxfp4", weight, true);
  for (const auto& [number, dtype] : kGgmlTypes) {
    if (is_plain_float(dtype) || !can_decode_blocks(dtype)) continue;
    const auto named = [type = dtype_name(dtype)](const char* side) {
      return fmt::format("{}/{}", side, type);
    };
    const bool in_ggml = number <= kLastTypeOfLibggml, encodes = can_encode_blocks(dtype);
    if (encodes) RegisterBenchmark(named("quantize").c_str(), time_blocks, dtype, weight, none);
    if (encodes && in_ggml)
      RegisterBenchmark(named("ggml-quantize").c_str(), time_libggml, dtype, weight, none);
    if (blocks_use_importances(dtype)) {
      RegisterBenchmark(named("imatrix").c_str(), time_blocks, dtype, weight, importances);
      RegisterBenchmark(named("ggml-imatrix").c_str(), time_libggml, dtype, weight, importances);
    }
    if (encodes || in_ggml)
      RegisterBenchmark(named("decode").c_str(), time_block_values, dtype, weight, false);
    if (in_ggml)
      RegisterBenchmark(named("ggml-decode").c_str(), time_block_values, dtype, weight, true);
  }
  RegisterBenchmark("merge/lora", time_lora, weight);
}

}  // namespace
}  // namespace graftfs

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  const auto weight = argc > 1 ? graftfs::read_weight(argv[1]) : graftfs::random_weight();
  graftfs::register_benchmarks(weight);
  benchmark::RunSpecifiedBenchmarks();
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel_bench: %s\n", error.what());
  return 1;
}
