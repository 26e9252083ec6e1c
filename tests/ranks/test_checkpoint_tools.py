"""`roundel checkpoint`, and the reader on checkpoints that have been tampered with."""

import copy
import json
import random
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import roundel.torch as rd
from roundel.checkpoint import export, manifest, rank_zero
from tests.launch import on_ranks
from tests.unit.test_manifests import roundel

KEYS = torch.tensor([[5, 10**12], [-7, 3]])


def make_model():
    torch.manual_seed(0)
    tables = {
        "fixed": rd.ShardedEmbedding([7, 20], 4, sharding="row"),
        "hashed": rd.ShardedEmbedding([9, 9], 2, hashed=True),
    }
    return nn.ModuleDict(
        {**tables, "norm": nn.BatchNorm1d(3).bfloat16(), "complex": nn.Linear(2, 2, dtype=torch.cfloat)}
    )


def save(directory):
    model = make_model()
    optimizer = rd.optim.SparseAdagrad(rd.split_parameters(model)[0])
    model.hashed(KEYS.abs()).sum().backward()
    optimizer.step()
    checkpoints = rd.Checkpointer(directory, model=model, optimizer=optimizer)
    checkpoints.save(1), checkpoints.save(2)
    return model.fixed.gather(), model.hashed(KEYS.abs()).detach(), model.complex.weight.detach()


@pytest.mark.parametrize("access", ["RankZeroWrites", "AllWrite"])
def test_a_checkpoint_is_listed_verified_and_exported_whole(tmp_path, access):
    env = {"ROUNDEL_CHECKPOINT_ACCESS": access, "ROUNDEL_CHECKPOINT_DIR": (folder := tmp_path / "run")}
    fixed, hashed, complex_weight = on_ranks("1x3", save, folder, env=env)[0]
    listing = roundel("checkpoint", "inspect", str(folder), "--arrays").stdout
    assert "0002-step-2: step 2" in listing and "model/fixed.weight: table [27, 4] float32" in listing
    assert f"try {folder}" in roundel("checkpoint", "inspect", str(tmp_path)).stderr
    assert roundel("checkpoint", "verify", str(folder)).stdout.count("sound") == 2

    command = "checkpoint", "export", str(folder), str(target := tmp_path / "model.safetensors")
    assert roundel(*command).exit_code == 0
    tensors = safetensors.torch.load_file(target)
    assert tensors["fixed.weight"].equal(fixed) and torch.view_as_complex(tensors["complex.weight"]).equal(
        complex_weight
    )
    keys, order = tensors["hashed.weight.1.keys"].sort()
    assert keys.tolist() == [3, 10**12] and tensors["hashed.weight.1.values"][order].equal(hashed[:, 1].flip(0))
    nn.BatchNorm1d(3).load_state_dict({name[5:]: each for name, each in tensors.items() if name.startswith("norm.")})
    assert "exists already" in roundel(*command).stderr

    target.unlink()
    (last := max(folder.glob("*/*/0*.safetensors"))).write_bytes(last.read_bytes()[:-1] + b"\xff")
    result = roundel("checkpoint", "verify", str(folder))
    assert result.exit_code == 1 and "step-1: sound" in result.stdout and "step-2: damaged" in result.stdout
    assert roundel(*command).exit_code == 2 and sorted(tmp_path.iterdir()) == [folder]


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(value)


def restore_from_mangled(directory):
    """The newest is changed, at random bytes or in one field under a checksum that fits."""
    expected, draw = save(directory)[0], random.Random(0)
    newest = max(directory.glob("*/*-step-*"))
    shutil.copytree(newest, sound := directory.with_name("sound"))
    contents, steps = json.loads((sound / manifest.NAME).read_text())["contents"], []
    for attempt in range(400):
        shutil.copytree(sound, newest, dirs_exist_ok=True)
        if attempt % 4:
            node, key = draw.choice(list(places(changed := copy.deepcopy(contents))))
            node[key] = draw.choice([None, -1, 0, 1, 2**40, 10**30, 0.5, "", "../x", [], {}, [[]], True])
            (newest / manifest.NAME).write_bytes(manifest.dump(changed))
        else:
            data = bytearray((path := draw.choice(sorted(newest.iterdir()))).read_bytes())
            data[(at := draw.randrange(len(data))) : at + draw.choice([1, 9, 10**6])] = draw.randbytes(1)
            path.write_bytes(data)
        try:
            export.verify(newest)
            export.write(newest, "model", directory.with_name(f"{attempt}.safetensors"))
        except rd.CheckpointError:
            pass
        model = make_model()
        model.fixed.load_state_dict({"weight": torch.zeros(27, 4)})
        try:
            steps.append(rd.Checkpointer.load(directory, model=model))
        except rd.CheckpointError:
            assert attempt % 4, "bad bytes must lead to the checkpoint before"
        else:
            assert model.fixed.gather().equal(expected)
    assert steps.count(1) > 200


def test_a_mangled_checkpoint_is_passed_over_or_refused_and_never_half_loaded(tmp_path):
    on_ranks("1x1", restore_from_mangled, tmp_path / "run")


def restore_with_each_file_damaged(directory):
    rank_zero.CHUNK_BYTES = 256  # More files than are read at once.
    model = nn.Linear(20, 20)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    model(torch.ones(20)).sum().backward()
    optimizer.step()
    checkpoints = rd.Checkpointer(directory, optimizer=optimizer)
    _, newest = checkpoints.save(1), checkpoints.save(2)
    paths = sorted(newest.glob("*.safetensors"))[:7]
    assert len(paths) == 7
    for path, position in zip(paths, [-1, 0, 7, 9, -1, 40, -1], strict=True):
        sound = path.read_bytes()
        rd.barrier()
        if not rd.rank():
            (damaged := bytearray(sound))[position] ^= 1
            path.write_bytes(damaged)
            with pytest.raises(rd.CheckpointError, match=f"{path.name} does not match its checksum"):
                export.verify(newest)
        assert rd.Checkpointer.load(directory, optimizer=optimizer) == 1
        if not rd.rank():
            path.write_bytes(sound)
        assert rd.Checkpointer.load(directory, optimizer=optimizer) == 2
    momentum = optimizer.state[model.weight]["momentum_buffer"]
    assert momentum.equal(torch.ones(20, 20)) and momentum.untyped_storage().resizable()


def test_damage_is_found_in_files_that_are_read_ahead(tmp_path):
    on_ranks("1x2", restore_with_each_file_damaged, tmp_path)
