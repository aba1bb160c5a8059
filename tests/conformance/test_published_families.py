"""Published models other than decoders answer from a mount as they did before."""

import subprocess

import pytest
import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from harness import mounted, published_model

CHANGES = [("--quantize", "fp8"), ("--cast", "bf16")]


@pytest.mark.parametrize("flags", CHANGES)
def test_whisper_transcribes(tmp_path, mnt, flags):
    words = "the capital of france is paris"
    subprocess.run(
        ["espeak-ng", "-s", "130", "-v", "en-us", "-w", tmp_path / "speech.wav", words], check=True
    )
    rate, samples = scipy.io.wavfile.read(tmp_path / "speech.wav")
    audio = scipy.signal.resample_poly(samples / 32768, 16000, rate)
    with mounted(published_model("openai/whisper-tiny"), mnt, *flags, "--strict"):
        processor = transformers.AutoProcessor.from_pretrained(mnt)
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(mnt)
        features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
        with torch.no_grad():
            tokens = model.generate(features.to(model.dtype), language="en", max_new_tokens=12)
    assert words in processor.decode(tokens[0], skip_special_tokens=True).lower()


@pytest.mark.parametrize("flags", CHANGES)
def test_bert_fills_a_mask(mnt, flags):
    with mounted(published_model("google-bert/bert-base-uncased"), mnt, *flags, "--strict"):
        fill = transformers.pipeline("fill-mask", str(mnt))
        assert fill("The capital of France is [MASK].")[0]["token_str"] == "paris"


@pytest.mark.parametrize("flags", CHANGES)
def test_minilm_embeds(mnt, flags):
    def embedding(folder):
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(
            "A cat sat.", return_tensors="pt"
        )
        with torch.no_grad():
            return transformers.AutoModel.from_pretrained(folder)(**tokens)[0].float().mean(1)

    source = published_model("sentence-transformers/all-MiniLM-L6-v2")
    with mounted(source, mnt, *flags, "--strict"):
        assert torch.cosine_similarity(embedding(mnt), embedding(source)) > 0.99
