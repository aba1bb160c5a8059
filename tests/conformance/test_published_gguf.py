"""SmolLM2 with an adapter merged in, served by transformers, llama-server and Ollama."""

import filecmp
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import peft
import pytest
import torch
import transformers
from gguf_models import MARKS, PROSE, assert_answers_like, exported
from harness import PROGRAM, graftfs, mount_status, mounted, report
from mounts import MIB, POD, crash, drop_mapped_pages, shell, view_status, wait_until
from quantized import differing
from torch_models import ANSWER, QUESTION, lesson


@pytest.fixture(scope="module")
def adapter(smollm, tmp_path_factory):
    """It teaches an answer that the model would never give."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    ids, labels = lesson(tokenizer)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=8,
        lora_alpha=32,
        target_modules=["q_proj", "k_proj", "v_proj", "down_proj"],
        layers_to_transform=list(range(24, 30)),
    )
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32), config
    )
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3)
    for _ in range(12):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("adapter")
    model.save_pretrained(folder)
    return folder


CHAT = f"""
import sys, transformers
chat = transformers.pipeline("text-generation", sys.argv[1])
print(chat({QUESTION}, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"])
"""


@pytest.mark.parametrize(
    ("enter", "way"),
    [([], []), ([], ["--no-mount"]), pytest.param(POD, [], marks=pytest.mark.root)],
    ids=["mount", "no mount", "pod"],
)
def test_transformers_gives_the_adapters_answer_in_fp8(smollm, adapter, enter, way):
    words = [PROGRAM, "run", smollm, "--lora", adapter, "--quantize", "fp8", *way]
    done = shell(*enter, *words, "--", sys.executable, "-c", CHAT, "{}")
    assert done.stdout.strip() == ANSWER
    assert ("cannot mount" in done.stderr) == bool(enter)


def test_it_equals_the_converter_and_answers_as_transformers_does(smollm, tmp_path, mnt):
    ours = exported(smollm, tmp_path / "ours.gguf", "--quantize", "gguf-bf16")
    keys, tensors = llama_cpp.read(ours)
    their_keys, their_tensors = llama_cpp.read(llama_cpp.convert(smollm, tmp_path / "theirs.gguf"))
    assert differing(tensors, their_tensors) == []
    assert [
        name
        for name in their_keys
        if keys.get(name) != their_keys[name] and not name.startswith("general.")
    ] == []
    text = f"<|im_start|>user\n{PROSE} {MARKS}<|im_end|>"
    assert llama_cpp.token_ids(ours, text) == transformers.AutoTokenizer.from_pretrained(
        smollm
    ).encode(text)
    # Part of this file is computed and cached, and the rest is copied.
    for _ in range(2):
        with mounted(smollm, mnt, "--quantize", "gguf-bf16"):
            assert_answers_like(smollm, mnt / "model.gguf", tmp_path, 0.03)
            assert filecmp.cmp(mnt / "model.gguf", ours, shallow=False)
    theirs = llama_cpp.quantize(ours, tmp_path / "theirs.gguf", "q4_k_m")
    graftfs("diff", theirs, exported(smollm, tmp_path / "q4.gguf", "--quantize", "gguf-q4_k_m"))


def test_llama_server_and_ollama_give_the_adapters_answer(smollm, adapter, tmp_path, mnt):
    flags = ["--lora", adapter, "--quantize", "gguf-q4_k_m"]
    port = llama_cpp.free_port()
    server = [
        llama_cpp.program("llama-server"),
        "-m",
        "{}/model.gguf",
        "--port",
        port,
        "-c",
        512,
        "-t",
        1,
    ]
    with llama_cpp.serving(
        [PROGRAM, "run", smollm, *flags, "--", *server], port, "/health", tmp_path / "log"
    ):
        reply = llama_cpp.request(
            port, "/v1/chat/completions", {"messages": QUESTION, "temperature": 0, "max_tokens": 20}
        )
    assert reply["choices"][0]["message"]["content"] == ANSWER

    port = llama_cpp.free_port()
    own = {
        "HOME": str(tmp_path),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "PATH": os.environ["PATH"],
    }
    with llama_cpp.serving(
        [llama_cpp.program("ollama"), "serve"], port, "/api/version", tmp_path / "log", env=own
    ):
        with mounted(smollm, mnt, *flags):
            system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
            lines = [
                f"FROM {mnt}/model.gguf",
                f"SYSTEM {system}",
                "PARAMETER temperature 0",
                "PARAMETER num_predict 20",
                "PARAMETER num_thread 1",
            ]
            (tmp_path / "Modelfile").write_text("\n".join(lines))
            llama_cpp.run("ollama", "create", "tiny", "-f", tmp_path / "Modelfile", env=own)
        # Ollama has its own copy by now.
        assert (
            llama_cpp.run(
                "ollama", "run", "tiny", QUESTION[0]["content"], env=own, input=b""
            ).strip()
            == ANSWER
        )


def test_an_adapter_in_a_q8_0_file_answers_and_only_it_is_cached(smollm, adapter, tmp_path, mnt):
    source = exported(smollm, tmp_path / "q8_0.gguf", "--quantize", "gguf-q8_0")
    with mounted(source, mnt, "--dequantize", "--lora", adapter, "--quantize", "same"):
        port, model = llama_cpp.free_port(), mnt / "model.gguf"
        server = [llama_cpp.program("llama-server"), "-m", model, "--port", port, "-c", 256]
        question = {"messages": QUESTION, "temperature": 0, "max_tokens": 20}
        with llama_cpp.serving(
            [*server, "-t", 1, "--no-warmup"], port, "/health", tmp_path / "log"
        ):
            reply = llama_cpp.request(port, "/v1/chat/completions", question)
        assert reply["choices"][0]["message"]["content"] == ANSWER
        # Six layers' queries, keys, values and ways down, at 34 bytes for 32 values.
        changed = 6 * 576 * (576 + 192 + 192 + 1536) * 34 // 32
        wait_until(lambda: view_status(mnt)["cache"]["stored_bytes"] >= changed)
        [view] = report("ls", source)["views"]
        header = source.stat().st_size - sum(each["bytes"] for each in view["tensors"])
        assert view_status(mnt)["cache"]["stored_bytes"] < header + changed + MIB // 8
    on_disk = sum(each.stat().st_blocks * 512 for each in (tmp_path / "cache").rglob("*"))
    assert on_disk < changed + 4 * MIB


def test_llama_server_keeps_answering_across_crashes_and_a_restart(smollm, mnt):
    """Without a cache there is no passthrough, so a server has to give every dropped page."""
    with mounted(smollm, mnt, "--quantize", "gguf-q8_0", "--cache-size", "0"):
        port, model = llama_cpp.free_port(), mnt / "model.gguf"
        server = [
            llama_cpp.program("llama-server"),
            "-m",
            model,
            "--port",
            port,
            "-c",
            256,
            "-t",
            1,
        ]
        question = {"messages": QUESTION, "temperature": 0, "max_tokens": 8, "cache_prompt": False}

        def ask():
            reply = llama_cpp.request(port, "/v1/chat/completions", question)
            return reply["choices"][0]["message"]["content"]

        with (
            llama_cpp.serving([*server, "--no-repack"], port, "/health", mnt.parent / "log") as pid,
            ThreadPoolExecutor() as pool,
        ):
            expected = ask()
            assert "Paris" in expected
            for round in range(11):
                drop_mapped_pages(pid, model)
                served, answer = view_status(mnt)["bytes_served"], pool.submit(ask)
                wait_until(lambda at=served: view_status(mnt)["bytes_served"] > at + 8 * MIB)
                crash(mnt) if round < 10 else graftfs("restart", mnt)
                assert answer.result() == expected
            assert mount_status(mnt)["restarts"] == 11
