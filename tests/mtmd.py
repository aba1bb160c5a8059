"""Shows a picture to a model through llama.cpp's libmtmd, and prints what it computed as JSON.

It runs as a program, since ggml ends the process on a bad model, and has an OpenMP of its own.

    mtmd.py LIBRARIES MODEL PROJECTOR WIDTH HEIGHT PROMPT < RGB
"""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p


class Parameters(ctypes.Structure):
    """Large enough for any of llama.cpp's, which keep their defaults here."""

    _fields_ = [("bytes", ctypes.c_uint64 * 64)]


class ProjectorParameters(ctypes.Structure):
    _fields_ = [
        ("use_gpu", c_bool),
        ("print_timings", c_bool),
        ("threads", c_int),
        ("markers", c_char_p * 2),
        ("flash_attention", c_int),
        ("warmup", c_bool),
        ("rest", ctypes.c_uint32 * 64),
    ]


class Text(ctypes.Structure):
    _fields_ = [("text", c_char_p), ("add_special", c_bool), ("parse_special", c_bool)]


class Handle(c_void_p):
    """ctypes leaves a subclass as it is, where it would make an int of a c_void_p."""


def main(libraries, model_path, projector_path, width, height, prompt):
    library = ctypes.CDLL(f"{libraries}/libmtmd.so")

    def call(name, *arguments, gives=Handle):
        function = getattr(library, name)
        function.restype = gives
        result = function(*arguments)
        assert gives is not Handle or result, name
        return result

    def run(name, *arguments):
        assert call(name, *arguments, gives=c_int) == 0, name

    call("llama_backend_init", gives=None)
    defaults = call("llama_model_default_params", gives=Parameters)
    model = call("llama_model_load_from_file", model_path.encode(), defaults)
    context = call(
        "llama_init_from_model", model, call("llama_context_default_params", gives=Parameters)
    )
    call("llama_set_n_threads", context, 1, 1, gives=None)
    options = call("mtmd_context_params_default", gives=ProjectorParameters)
    options.use_gpu, options.threads, options.flash_attention, options.warmup = False, 1, 0, False
    projector = call("mtmd_init_from_file", projector_path.encode(), model, options)

    picture = call("mtmd_bitmap_init", int(width), int(height), sys.stdin.buffer.read())
    chunks, text = call("mtmd_input_chunks_init"), Text(prompt.encode(), True, True)
    run("mtmd_tokenize", projector, chunks, byref(text), byref(picture), c_size_t(1))
    ids, features, columns = [], [], call("llama_model_n_embd_inp", model, gives=c_int)
    for place in range(call("mtmd_input_chunks_size", chunks, gives=c_size_t)):
        chunk = call("mtmd_input_chunks_get", chunks, c_size_t(place))
        count = call("mtmd_input_chunk_get_n_tokens", chunk, gives=c_size_t)
        tokens = call(
            "mtmd_input_chunk_get_tokens_text", chunk, byref(c_size_t()), gives=POINTER(c_int)
        )
        ids += tokens[:count] if tokens else [None] * count
        if not tokens:
            run("mtmd_encode_chunk", projector, chunk)
            values = call("mtmd_get_output_embd", projector, gives=POINTER(c_float))
            features.append(values[: count * columns])
    run("mtmd_helper_eval_chunks", projector, context, chunks, 0, 0, 512, True, byref(c_int()))
    vocabulary = call("llama_vocab_n_tokens", call("llama_model_get_vocab", model), gives=c_int)
    logits = call("llama_get_logits_ith", context, -1, gives=POINTER(c_float))[:vocabulary]
    json.dump({"ids": ids, "features": features, "logits": logits}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
