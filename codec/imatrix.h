#pragma once

// Where the values of an importance matrix lie in its file. That is llama.cpp's GGUF, its older
// form, or safetensors.

#include "codec/safetensors.h"

namespace graftfs {

struct ImatrixHeader {
  // An importance is a sum of squares over its count.
  struct Entry {
    HeaderEntry sums;  // Its places are counted from the start of the file.
    // Where the F32 counts lie. Each is for an equal share of the sums.
    uint64_t counts_begin = 0, counts = 0;
    float count = 1;  // For all the sums, if the file has no such counts.
  };

  std::vector<Entry> entries;
  bool is_of_llama_cpp = true;
  std::string dataset = {};  // The first, as the file names it.
  uint32_t chunks = 0;
};

// Tells the forms apart by their first bytes. Throws for any other file, and for one with no entry.
// `read` is asked only for bytes that the file has.
ImatrixHeader parse_imatrix(uint64_t file_size,
                            const std::function<void(uint64_t offset, Bytes out)>& read);

// Divides the sums by the rounded count, or gives ones if that is 0. Returns false for a value that
// is negative or not finite.
bool mean_importances(ConstBytes sums, ConstBytes count, Bytes out);

}  // namespace graftfs
