#include "overlay/tensor/tensor.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {
namespace {

class StoredData final : public SourceData {
 public:
  StoredData(const Shard& home, uint64_t offset, uint64_t length, std::string_view name)
      : SourceData(*home.file, offset, length, name), shard(&home) {}

  const Shard* shard;
};

// All tensors of a shard, in two blocks of memory.
struct ShardTable {
  std::shared_ptr<const Shard> shard;
  std::string names;
  std::vector<StoredData> data;
};

const StoredData& as_stored(const void* body) {
  return *static_cast<const StoredData*>(static_cast<const Data*>(body));
}

}  // namespace

// Millions of tensors have few forms. Each is kept once, for the life of the process.
struct Tensor::Form {
  Kind kind;
  Dtype dtype;
  Shape shape;

  auto operator<=>(const Form&) const = default;
};

Tensor::Tensor(Kind kind, Dtype dtype, Shape shape, std::shared_ptr<const void> body)
    : body_(std::move(body)) {
  static std::mutex mutex;
  static auto& forms = *new std::set<Form>;
  // The forms that this thread met last need neither the lock nor a search.
  thread_local std::array<const Form*, 8> recent{};
  for (const Form* form : recent) {
    form_ = form;
    if (form != nullptr && form->kind == kind && form->dtype == dtype && form->shape == shape)
      return;
  }
  if (shape.size() > kMaxRank) fail("a tensor may have at most {} axes", kMaxRank);
  const std::lock_guard lock(mutex);
  form_ = &*forms.insert({kind, dtype, std::move(shape)}).first;
  std::shift_right(recent.begin(), recent.end(), 1);
  recent.front() = form_;
}

Tensor::Tensor(Dtype dtype, Shape shape, DataPtr data)
    : Tensor(Kind::Plain, dtype, std::move(shape), std::move(data)) {
  if (const Data& own = data_ref(); byte_size(dtype, form_->shape) != own.size())
    fail("{} is not the size of {} {}", own.origin(), dtype_name(dtype), shape_text(form_->shape));
}

Tensor::Tensor(Dtype dtype, Shape shape, Quantized quantized)
    : Tensor(Kind::Quantized, dtype, std::move(shape),
             std::make_shared<Quantized>(std::move(quantized))) {}

std::vector<Tensor> Tensor::stored(std::shared_ptr<const Shard> shard,
                                   const std::vector<HeaderEntry>& entries, uint64_t data_start) {
  const auto table = std::make_shared<ShardTable>(ShardTable{std::move(shard)});
  for (const HeaderEntry& entry : entries) table->names += entry.name;
  table->names.shrink_to_fit();
  table->data.reserve(entries.size());
  std::vector<Tensor> tensors;
  tensors.reserve(entries.size());
  for (std::string_view names = table->names; const HeaderEntry& entry : entries) {
    const Data& data =
        table->data.emplace_back(*table->shard, data_start + entry.begin, entry.end - entry.begin,
                                 names.substr(0, entry.name.size()));
    tensors.push_back({Kind::Stored, entry.dtype, entry.shape, DataPtr(table, &data)});
    names.remove_prefix(entry.name.size());
  }
  return tensors;
}

Tensor Tensor::absent(std::string reason) {
  return {Kind::Absent, Dtype::U8, {}, std::make_shared<std::string>(std::move(reason))};
}

bool Tensor::is_absent() const { return form_->kind == Kind::Absent; }

const Tensor::Form& Tensor::present() const {
  if (is_absent()) throw Error(*static_cast<const std::string*>(body_.get()));
  return *form_;
}

Dtype Tensor::dtype() const { return present().dtype; }

const Shape& Tensor::shape() const { return present().shape; }

DataPtr Tensor::data() const { return {body_, &data_ref()}; }

const Data& Tensor::data_ref() const {
  if (present().kind == Kind::Quantized) {
    const Tensor& codes = quantized()->parts.front().tensor;
    // A weight that cannot be decoded has nothing but the dtype and shape of its codes.
    const bool is_opaque = dtype() == codes.dtype() && shape() == codes.shape();
    fail("{} is a quantized weight{}", codes.data()->origin(),
         is_opaque ? " that graftfs can move but not decode; start from the unquantized model"
                   : "; put a `dequantize` step before this one");
  }
  return *static_cast<const Data*>(body_.get());
}

const Quantized* Tensor::quantized() const {
  return form_->kind == Kind::Quantized ? static_cast<const Quantized*>(body_.get()) : nullptr;
}

std::string_view Tensor::stored_name() const { return as_stored(body_.get()).tensor(); }

const Shard* Tensor::shard_holding(std::string_view name) const {
  return form_->kind == Kind::Stored && stored_name() == name ? as_stored(body_.get()).shard
                                                              : nullptr;
}

Tensors::iterator find_after(Tensors& tensors, Tensors::iterator last, std::string_view name) {
  if (last != tensors.end() && ++last != tensors.end() && last->first == name) return last;
  return tensors.find(name);
}

std::string_view module_of(std::string_view name) {
  constexpr std::string_view suffix = ".weight";
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : name;
}

void check_tensor_name(std::string_view name) {
  if (name.empty() || name == "__metadata__" || name.size() > kMaxNameBytes || !is_utf8(name))
    fail("a tensor cannot be called '{:.200}'", name);
}

void add_tensor(Tensors& tensors, std::string name, Tensor tensor) {
  add_tensor(tensors, tensors.end(), std::move(name), std::move(tensor));
}

Tensors::iterator add_tensor(
    Tensors& tensors, Tensors::const_iterator next, std::string name,
    Tensor tensor) {  // NOLINT(performance-unnecessary-value-param): moved.
  check_tensor_name(name);
  if (tensors.size() >= kMaxTensors) fail("more than {}", count_of(kMaxTensors, "tensor"));
  const Quantized* weight = tensor.quantized();
  if (weight != nullptr && weight->parts.front().suffix.starts_with('.') && module_of(name) == name)
    fail("'{}' is a quantized weight, so its name must end in '.weight'", name);
  const size_t count = tensors.size();
  const auto place = tensors.try_emplace(next, std::move(name), std::move(tensor));
  if (tensors.size() == count) fail("two tensors would be called '{}'", place->first);
  return place;
}

}  // namespace graftfs
