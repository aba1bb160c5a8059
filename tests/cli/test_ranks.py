"""One rank's file of a distributed checkpoint is not taken for a model."""

import pytest
import torch
from harness import diagnostic_codes, graftfs, random_bf16, refusal, write_shard

MEGATRON = "mp_rank_00/model_optim_rng.pt mp_rank_01/model_optim_rng.pt"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the files, each with the same tensor, and returns the first."""
    monkeypatch.chdir(tmp_path)

    def write(names):
        for path in (tmp_path / "in" / name for name in names.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".safetensors":
                write_shard(path, {"w": random_bf16(0, 2, 2)})
            elif path.suffix == ".json":
                path.write_text("{}")
            else:
                torch.save({"w": torch.ones(2, 2)}, path)
        return tmp_path / "in" / names.split()[0]

    return write


@pytest.mark.parametrize(
    "names",
    [
        "consolidated.00.pth consolidated.01.pth",
        "consolidated.01.pth",
        "model_rank_0.pt model_rank_1.pt",
        "model_rank_1.pt",
        "model_rank_8.pt model_rank_0.pt",
        "mp_rank_00_model_states.pt mp_rank_01_model_states.pt",
        "layer_01-model_00-model_states.pt",
        "model_world_size_2_rank_0.pt config.json",
        "model0-mp2.safetensors config.json",
        "rank0.safetensors rank1.safetensors config.json",
        "model-rank-0-part-0.safetensors model-rank-1-part-0.safetensors",
        "shard-00001-model-00001-of-00001.safetensors shard-00002-model-00001-of-00001.safetensors",
        "llama-tp2-rank0.pt llama-tp2-rank1.pt",
        "model_tp0_pp0.pt model_tp0_pp1.pt",
        "dp_rank_00_tp_rank_01_pp_rank_00.pt",
        "mp_rank_00_000/model_optim_rng.pt mp_rank_00_001/model_optim_rng.pt",
        "rank_0/model.safetensors rank_1/model.safetensors rank_0/config.json",
        MEGATRON,
    ],
)
def test_one_rank_is_refused_by_its_file_and_by_its_folder(write, tmp_path, names):
    file = write(names)
    assert "--allow one-rank" in refusal("ls", file)
    assert "one-rank" in diagnostic_codes(file, "--allow", "one-rank")
    for folder in {file.parent, tmp_path / "in"}:
        message = refusal("ls", folder)
        assert "name one" not in message and "did you mean" not in message


@pytest.mark.parametrize(
    "names",
    [
        "consolidated.00.pth params.json",
        "model_world_size_1_rank_0.pt",
        "model0-mp1.safetensors config.json",
        "rank0.safetensors",
        "mp_rank_00/model_optim_rng.pt",
        "lora_rank_8/model.pt lora_rank_16/model.pt",
        "rank16.safetensors",
        "llama-tp1/model.safetensors llama-tp2/model.safetensors",
        "model.safetensors model_rank_0.pt model_rank_1.pt",
        "pytorch_model.bin optimizer_rank_0.pt optimizer_rank_1.pt",
    ],
)
def test_a_whole_model_is_not_taken_for_a_rank(write, names):
    file = write(names)
    for target in (file, file.parent):
        assert "one-rank" not in diagnostic_codes(target)


def test_a_link_or_the_working_folder_does_not_hide_a_rank(write, tmp_path):
    file = write(MEGATRON)
    (tmp_path / "model.pt").symlink_to(file)
    assert "--allow one-rank" in refusal("ls", "./model.pt")
    assert "--allow one-rank" in refusal("ls", ".", cwd=file.parent)
    write("mp_rank_00/distrib_optim.pt")
    assert "name one" not in refusal("ls", file.parent)


def test_the_stages_of_a_pipeline_are_a_model_if_all_are_there(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in (0, 2, 1):
        write_shard(
            tmp_path / f"in/pp-rank-{rank}-of-3.safetensors", {f"w{rank}": random_bf16(0, 2)}
        )
        graftfs("ls", tmp_path / "in", status=0 if rank == 1 else 2)
