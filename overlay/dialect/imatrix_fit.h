#pragma once

// Tells whether an imatrix was made for a model.

#include "overlay/dialect/matrices.h"

namespace graftfs {

// llama-quantize passes over this entry if it has another length than its weight needs.
inline constexpr std::string_view kEmbeddingEntry = "token_embd.weight";

struct ImatrixFit {
  uint64_t matched = 0;    // The sets of entries that have a weight.
  std::string fault = {};  // Why the file is for another model, or "".
};

// Outside llama.cpp's files, one vector may serve all the experts of a stack.
ImatrixFit fit_imatrix(const MatrixIndex& entries, const MatrixIndex& model, bool is_of_llama_cpp);

// Returns why an entry cannot be that of a weight, or "".
std::string entry_fault(const Tensors::value_type& entry, MatrixPlace weight, bool is_of_llama_cpp);

}  // namespace graftfs
