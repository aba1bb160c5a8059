"""A published model describes a picture, from one mount that has the model and its projector."""

import llama_cpp
from harness import mounted, published_model, write_recipe
from PIL import Image, ImageDraw


def test_smolvlm_describes_a_picture(tmp_path, mnt, monkeypatch):
    # The pinned build's own kernels use no AVX, and take several times as long as its BLAS.
    monkeypatch.setenv("MTMD_BACKEND_DEVICE", "BLAS")
    source = published_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((96, 96, 416, 416), "red")
    picture.save(tmp_path / "picture.png")
    outputs = {
        "gguf-q8_0": {},
        # Otherwise the picture would be enlarged to 16 tiles, each of which takes seconds.
        "mmproj-f16": {"metadata": {"clip.vision.preproc_image_size": 512}},
    }
    views = {
        scheme: {
            "from": source,
            "steps": [{"quantize": scheme}],
            "output": {"folder": "."} | output,
        }
        for scheme, output in outputs.items()
    }
    with mounted(write_recipe(tmp_path / "recipe.json", {"views": views}), mnt, "--strict"):
        assert sorted(path.name for path in mnt.glob("[!.]*")) == ["mmproj.gguf", "model.gguf"]
        files = ["-m", mnt / "model.gguf", "--mmproj", mnt / "mmproj.gguf"]
        question = ["--image", tmp_path / "picture.png", "-p", "Describe the picture."]
        flags = ["--temp", 0, "-n", 24, "-c", 512, "-t", 1, "-fa", "off", "--no-warmup"]
        answer = llama_cpp.run("llama-mtmd-cli", *files, *question, *flags).lower()
    assert "red" in answer and "circ" in answer, answer
