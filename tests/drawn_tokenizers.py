"""Tokenizers drawn by seed from the options of `tokenizers`, `sentencepiece` and transformers.

Each function writes one into a folder, and returns its own way to encode a text.
"""

import io
import json

import llama_cpp
import sentencepiece
import tokenizers
import transformers
from gguf_models import CORPUS, LLAMA, PROSE, splitting, steps_of
from harness import report
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers

LINES = [*CORPUS[1:], "x = 1020 + 2010,  y =    3;\tit's (a-b)"]
ORDINARY = [
    "\n".join([PROSE, *CORPUS[:2], LINES[-1]]) + " ",
    "The other, with 2010 and weather:  ﬁne ｗide ½ ² Привет,\r\n\tthere  \n\nA ing the,x ",
]
MARKED = "<s>so <sep> and<sep>x </s> <think>\n it</s>"
PRE_TOKENIZERS = [
    "gpt-2",
    "smollm",
    "llama-bpe",
    "dbrx",
    "qwen2",
    "qwen35",
    "gpt-4o",
    "tekken",
    "deepseek-v3",
]
MARKERS = ["<unk>", "<s>", "</s>"]
WORDS = [",", "1", "\n", "the", "ther", "here", "ing", "é", "  ", "▁▁", "▁the", "Привет", "½"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def llama_ids(model, text):
    """Unlike llama.cpp's other programs, llama-tokenize adds an end token only with a first one."""
    ids = llama_cpp.token_ids(model, text)
    keys = report("ls", model)["views"][0]["metadata"]
    if keys["tokenizer.ggml.add_eos_token"] and not keys["tokenizer.ggml.add_bos_token"]:
        ids.append(keys["tokenizer.ggml.eos_token_id"])
    return ids


def mostly(draw, usual, *others, odds=0.08):
    """So that most tokenizers have at most one oddity, which no other then hides."""
    return draw.choice(others) if draw.random() < odds else usual


def added_tokens(draw):
    texts = mostly(draw, [], *(draw.sample(WORDS, count) for count in (1, 1, 3)), odds=0.3)
    flags = ["lstrip", "rstrip", "single_word"]
    return [
        AddedToken(
            text,
            normalized=draw.random() < 0.5,
            special=draw.random() < 0.3,
            **{flag: draw.random() < 0.02 for flag in flags},
        )
        for text in texts + draw.sample(["<sep>", "<think>"], draw.randrange(3))
    ]


def post_processor(draw, tokenizer):
    start, end = [(text, tokenizer.token_to_id(text)) for text in ("<s>", "</s>")]

    def template(form):
        return processors.TemplateProcessing(form, special_tokens=[start, end])

    usual = [
        processors.ByteLevel(),
        *map(template, ["$A", "<s> $A", "$A </s>", "<s> $A </s>", "</s> $A", "$A <s>"]),
        processors.Sequence([processors.ByteLevel(), template("<s> $A")]),
        processors.RobertaProcessing(end, start),
        processors.BertProcessing(end, start),
    ]
    odd = map(template, ["<s> <s> $A", "$A </s> <s>", "$A </s> $A"])
    return mostly(draw, draw.choice(usual), *odd, odds=0.05)


def odd_normalizers(draw):
    names = ["NFC", "NFD", "NFKC", "Lowercase", "Strip", "StripAccents", "Nmt"]
    odd = [getattr(normalizers, name)() for name in names]
    odd += [normalizers.Replace("'", "' "), normalizers.Replace(Regex(" {2,}"), " ")]
    return mostly(draw, [], *([each] for each in odd))


def odd_pre_tokenizers(draw):
    odd = [pre_tokenizers.Digits(True), pre_tokenizers.Digits(False), pre_tokenizers.Punctuation()]
    odd += [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(" ", "merged_with_previous")]
    return mostly(draw, [], *([each] for each in odd), odds=0.12)


def finish(draw, folder, tokenizer):
    tokenizer.add_tokens(added_tokens(draw))
    if draw.random() < 0.9:
        tokenizer.post_processor = post_processor(draw, tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    for stale in ("add_bos_token", "add_eos_token", "add_prefix_space"):
        config |= mostly(draw, {}, {stale: True}, {stale: False}, odds=0.3)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return transformers.AutoTokenizer.from_pretrained(folder).encode


def byte_level(draw, folder):
    pre = draw.choice(PRE_TOKENIZERS)
    affix = mostly(draw, {}, {"end_of_word_suffix": "</w>"}, odds=0.03)
    options = mostly(draw, {}, {"dropout": 0.5}, {"unk_token": "<unk>"}, {"byte_fallback": True})
    ignores = mostly(draw, pre in ("llama-bpe", "tekken"), True, False)
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=ignores, **affix, **options))
    # It learns merges across words, so that another way to cut the text gives other ids.
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting())
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=MARKERS,
        initial_alphabet=mostly(draw, pre_tokenizers.ByteLevel.alphabet(), [], odds=0.05),
        max_token_length=6,
        show_progress=False,
        **affix,
    )
    tokenizer.train_from_iterator(LINES, trainer)
    odd = [[pre_tokenizers.ByteLevel()], splitting(LLAMA)[::-1], splitting(LLAMA)[:1], splitting()]
    steps = odd_pre_tokenizers(draw) + mostly(draw, steps_of(pre), *odd)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = normalizers.Sequence(odd_normalizers(draw))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return finish(draw, folder, tokenizer)


def metaspace(draw, folder):
    """Trained by `tokenizers` in SentencePiece's style."""
    common = {"vocab_size": 450, "special_tokens": MARKERS, "show_progress": False}
    falls_back = mostly(draw, True, False, odds=0.06)
    bpe = models.BPE(
        unk_token="<unk>", byte_fallback=falls_back, ignore_merges=draw.random() < 0.05
    )
    kind, trainer = draw.choices(
        [
            (bpe, trainers.BpeTrainer(max_token_length=8, **common)),
            (models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **common)),
            (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer(**common)),
            (models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer(**common)),
        ],
        [20, 8, 1, 1],
    )[0]
    tokenizer = tokenizers.Tokenizer(kind)
    learning = [pre_tokenizers.Metaspace(split=draw.random() < 0.85)]
    learning += draw.choice([[], [pre_tokenizers.Digits(True)]])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(learning)
    tokenizer.train_from_iterator(LINES, trainer)
    if kind is bpe:
        file = json.loads(tokenizer.to_str())
        vocabulary, merges = file["model"]["vocab"], file["model"]["merges"]
        for text in mostly(draw, BYTES, BYTES[:128], odds=0.04):
            vocabulary[text] = len(vocabulary)
        mostly(draw, len, draw.shuffle, list.reverse, lambda each: each.pop(3))(merges)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(file))
    escape, prepend = normalizers.Replace(" ", "▁"), normalizers.Prepend("▁")
    scheme = draw.choice(["always", "first", "never"])
    own = pre_tokenizers.Metaspace(mostly(draw, "▁", "_", odds=0.03), scheme, draw.random() < 0.5)
    before, steps = draw.choice(
        [([escape], []), ([prepend, escape], []), ([], [own]), ([], [own]), ([escape], [own])]
    )
    tokenizer.normalizer = normalizers.Sequence(odd_normalizers(draw) + before)
    steps += odd_pre_tokenizers(draw)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(mostly(draw, steps, steps[::-1]))
    return finish(draw, folder, tokenizer)


def train_pieces(folder, **options):
    """Like Llama 2's, but for the options."""
    usual = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "vocab_size": 600,
        "hard_vocab_limit": False,
        "num_threads": 1,
        "minloglevel": 3,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, **usual | options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def draw_pieces(draw, folder):
    kind = mostly(draw, draw.choice(["bpe", "bpe", "unigram"]), "char", "word", odds=0.06)
    odds = 0.6 if kind == "unigram" else 0.08
    symbols = mostly(draw, [], *([word] for word in WORDS if word != "  "), odds=0.3)
    return train_pieces(
        folder,
        model_type=kind,
        byte_fallback=mostly(draw, kind != "unigram", kind == "unigram", odds=0.08),
        normalization_rule_name=mostly(draw, "identity", "nmt_nfkc", "nfkc_cf", odds=odds),
        remove_extra_whitespaces=draw.random() < odds,
        add_dummy_prefix=draw.random() < 0.65,
        treat_whitespace_as_suffix=draw.random() < 0.06,
        split_digits=draw.random() < 0.5,
        split_by_whitespace=draw.random() < 0.7,
        allow_whitespace_only_pieces=draw.random() < 0.5,
        character_coverage=draw.choice([0.98, 1.0]),
        user_defined_symbols=symbols + draw.choice([[], ["<sep>"]]),
        **draw.choice([{}, {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}]),
    )


def pieces(draw, folder):
    """Only tokenizer.model, which sentencepiece itself reads."""
    processor = draw_pieces(draw, folder)
    starts, ends = draw.random() < 0.7, draw.random() < 0.2
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    config |= {"add_bos_token": starts, "add_eos_token": ends}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    def encode(text):
        return processor.encode(text, add_bos=starts, add_eos=ends)

    # It finds no control token in a text.
    return lambda text: None if text == MARKED else encode(text)


def converted(draw, folder):
    """A tokenizer.model that transformers has loaded and saved again."""
    processor = draw_pieces(draw, folder)
    config = {
        "tokenizer_class": draw.choice(["LlamaTokenizer", "PreTrainedTokenizerFast"]),
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": draw.random() < 0.7,
        "legacy": draw.random() < 0.5,
        "add_prefix_space": processor.encode("a", out_type=str)[0].startswith("▁"),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(added_tokens(draw))
    # transformers loses a piece with a character that has none, and graftfs then follows the model.
    vocabulary = {processor.id_to_piece(id) for id in range(len(processor))}
    loses = any(set(piece) - vocabulary for piece in vocabulary if "<" not in piece)
    if draw.random() < 0.5 or loses:
        (folder / "tokenizer.model").unlink()
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder).encode


KINDS = [byte_level, metaspace, pieces, converted]
