#pragma once

// The header of a GGUF file. Shapes are in PyTorch's order here, which the file reverses.

#include <array>
#include <functional>

#include "codec/gguf_value.h"
#include "codec/safetensors.h"

namespace graftfs {

inline constexpr std::string_view kGgufMagic = "GGUF";
inline constexpr std::string_view kGgufArchitectureKey = "general.architecture";
inline constexpr size_t kMaxGgufNameBytes = 63, kMaxGgufRank = 4;
inline constexpr size_t kMaxGgufTensors = 1'000'000, kMaxGgufKeys = 65'536;

// ggml's number for each dtype that it has.
inline constexpr auto kGgmlTypes = std::to_array<std::pair<uint32_t, Dtype>>({
    {0, Dtype::F32},      {1, Dtype::F16},     {2, Dtype::Q4_0},     {3, Dtype::Q4_1},
    {6, Dtype::Q5_0},     {7, Dtype::Q5_1},    {8, Dtype::Q8_0},     {9, Dtype::Q8_1},
    {10, Dtype::Q2_K},    {11, Dtype::Q3_K},   {12, Dtype::Q4_K},    {13, Dtype::Q5_K},
    {14, Dtype::Q6_K},    {15, Dtype::Q8_K},   {16, Dtype::IQ2_XXS}, {17, Dtype::IQ2_XS},
    {18, Dtype::IQ3_XXS}, {19, Dtype::IQ1_S},  {20, Dtype::IQ4_NL},  {21, Dtype::IQ3_S},
    {22, Dtype::IQ2_S},   {23, Dtype::IQ4_XS}, {24, Dtype::I8},      {25, Dtype::I16},
    {26, Dtype::I32},     {27, Dtype::I64},    {28, Dtype::F64},     {29, Dtype::IQ1_M},
    {30, Dtype::BF16},    {34, Dtype::TQ1_0},  {35, Dtype::TQ2_0},   {39, Dtype::MXFP4},
    {40, Dtype::NVFP4},   {41, Dtype::Q1_0},   {42, Dtype::Q2_0},    {43, Dtype::F8_E4M3},
});

// Throws for a dtype that ggml lacks.
uint32_t ggml_type_of(Dtype dtype);

// What the data's start and each tensor are padded to. Throws if the keys give a wrong one.
uint64_t gguf_alignment(const GgufKeys& keys);

struct GgufHeader {
  GgufKeys keys;
  std::vector<HeaderEntry> entries;  // In the order of their data.
  uint64_t data_start;
};

// Throws unless the keys and tensors have distinct names, and the tensors fill the rest of the file
// in order. `read` is asked only for bytes that the file has, and for little beyond the header.
GgufHeader parse_gguf(uint64_t file_size,
                      const std::function<void(uint64_t offset, Bytes out)>& read);

// A header, in parts, so that the tokenizers of many views stay one copy.
using GgufHeaderParts = std::vector<std::shared_ptr<const std::string>>;

// The result lacks the padding before the data. Throws for what the format cannot hold.
GgufHeaderParts write_gguf(const GgufKeys& keys, const std::vector<HeaderEntry>& entries);

}  // namespace graftfs
