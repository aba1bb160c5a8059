// Reads SentencePiece's tokenizer.model. The library checks the file and gives its pieces, but
// hides the settings, so those are read from the protocol buffer.

#include <sentencepiece_processor.h>

#include "base/error.h"
#include "overlay/dialect/gguf/token_list.h"

namespace graftfs {
namespace {

class ProtoMessage {
 public:
  explicit ProtoMessage(std::string_view bytes) : rest_(bytes) {
    while (!rest_.empty()) {
      const uint64_t tag = take_number(), wire = tag & 7;
      Field& field = fields_.emplace_back(Field{tag >> 3, 0, {}});
      if (wire == 0 || wire == 2) field.number = take_number();
      const uint64_t size = wire == 0 ? 0 : wire == 2 ? field.number : wire == 1 ? 8 : 4;
      if (size > rest_.size()) fail("not a SentencePiece model");
      field.bytes = rest_.substr(0, size);
      rest_.remove_prefix(size);
    }
  }

  uint64_t number(uint64_t key, uint64_t usual) const {
    for (const Field& field : fields_)
      if (field.key == key) usual = field.number;
    return usual;
  }

  std::vector<std::string_view> all(uint64_t key) const {
    std::vector<std::string_view> values;
    for (const Field& field : fields_)
      if (field.key == key) values.push_back(field.bytes);
    return values;
  }

  std::string_view bytes(uint64_t key) const {
    const std::vector<std::string_view> values = all(key);
    return values.empty() ? "" : values.back();
  }

 private:
  struct Field {
    uint64_t key, number;
    std::string_view bytes;
  };

  uint64_t take_number() {
    uint64_t number = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      number |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return number;
    }
    fail("not a SentencePiece model");
  }

  std::string_view rest_;
  std::vector<Field> fields_;
};

// The numbers of sentencepiece_model.proto, with a line for each message.
namespace piece_proto {
constexpr uint64_t kPieces = 1, kTrainer = 2, kNormalizer = 3;
constexpr uint64_t kType = 3;
constexpr uint64_t kAlgorithm = 3, kSpaceIsSuffix = 24, kByteFallback = 35;
constexpr uint64_t kCharsmap = 2, kAddsPrefix = 3, kSqueezes = 4, kEscapes = 5;
constexpr uint64_t kUnigram = 1, kWord = 3;  // These are algorithms.
}  // namespace piece_proto

}  // namespace

TokenList read_piece_model(const std::string& bytes) {
  namespace proto = piece_proto;
  sentencepiece::SentencePieceProcessor library;
  if (!library.LoadFromSerializedProto(bytes).ok()) fail("not a SentencePiece model");
  const ProtoMessage model(bytes), trainer(model.bytes(proto::kTrainer)),
      normalizer(model.bytes(proto::kNormalizer));

  TokenList list;
  list.has_scores = true;
  const uint64_t algorithm = trainer.number(proto::kAlgorithm, proto::kUnigram);
  list.kind = algorithm == proto::kUnigram ? TokenizerKind::Unigram : TokenizerKind::Pieces;
  const std::vector<std::string_view> pieces = model.all(proto::kPieces);
  if (std::cmp_not_equal(pieces.size(), library.GetPieceSize())) fail("not a SentencePiece model");
  for (int id = 0; id < library.GetPieceSize(); ++id) {
    // GGUF took its numbers for the types from SentencePiece.
    const uint64_t number = ProtoMessage(pieces[id]).number(proto::kType, 1);
    TokenType type =
        number >= 1 && number <= 6 ? static_cast<TokenType>(number) : TokenType::Normal;
    if (type == TokenType::Unknown) list.unknown_id = id;
    if (type == TokenType::UserDefined) {
      list.whole_pieces.insert(id);
      type = TokenType::Normal;
    }
    list.tokens.push_back({library.IdToPiece(id), library.GetScore(id), type});
  }

  const bool prefixes = normalizer.number(proto::kAddsPrefix, 1) != 0;
  list.rules.prefix = prefixes ? SpacePrefix::Always : SpacePrefix::Never;
  list.rules.squeezes_spaces = normalizer.number(proto::kSqueezes, 1) != 0;
  list.rules.charsmap = normalizer.bytes(proto::kCharsmap);
  if (algorithm == proto::kWord) list.differs("tokenizer.model is a model of whole words");
  if (algorithm == proto::kUnigram && trainer.number(proto::kByteFallback, 0) != 0)
    list.differs("tokenizer.model is a Unigram model that falls back on bytes");
  if (prefixes && trainer.number(proto::kSpaceIsSuffix, 0) != 0)
    list.differs("tokenizer.model puts a space after the text (treat_whitespace_as_suffix)");
  if (normalizer.number(proto::kEscapes, 1) == 0)
    list.differs("tokenizer.model leaves spaces as they are (escape_whitespaces)");
  return list;
}

}  // namespace graftfs
