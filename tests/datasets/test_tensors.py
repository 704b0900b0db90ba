"""Float data and conditions from batches, Datasets and files."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, IS_PAD, NESTED_CONDITIONS, fill_padding, wrap_robot
from helpers import has_same_weights
from safetensors.torch import save_file
from torch.utils.data import ChainDataset, DataLoader, Dataset, TensorDataset

from wtaflow import WtaflowError
from wtaflow.data.tensor_files import read_conditions
from wtaflow.data.tensors import open_tensors

LABELS = CONDITIONS["task"]
OBSERVATIONS = CONDITIONS["seen"]
TASK = NESTED_CONDITIONS["task"]


class FunctionDataset(Dataset):
    def __init__(self, get_item, count=40):
        self.get_item = get_item
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.get_item(index)


def get_nested_item(index):
    return {
        "obs": {"seen": OBSERVATIONS[index].numpy(), "is_pad": IS_PAD[index].tolist()},
        "task": TASK[index],
    }


def assert_examples_equal(examples, data, conditions):
    assert torch.equal(examples.data, data)
    assert examples.compute_fingerprint() == open_tensors((data, conditions)).compute_fingerprint()


def save_tensors(path, content):
    if path.suffix == ".npz":
        np.savez(path, **{name: np.asarray(values) for name, values in content.items()})
    else:
        {".safetensors": save_file, ".pt": torch.save}[path.suffix](content, path)
    return path


@pytest.mark.parametrize(
    ("dataset", "conditions"),
    [
        (FunctionDataset(lambda index: ACTIONS[index]), None),
        (TensorDataset(ACTIONS), None),
        (TensorDataset(ACTIONS, LABELS), LABELS),
        (FunctionDataset(lambda index: {"data": ACTIONS[index], "labels": index % 2}), LABELS),
        (FunctionDataset(lambda index: (ACTIONS[index], get_nested_item(index))), NESTED_CONDITIONS),
    ],
)
def test_dataset_items_of_each_form_are_collated(dataset, conditions):
    assert_examples_equal(open_tensors(dataset), ACTIONS, conditions)


def test_dataset_and_file_train_like_batch(train, tmp_path):
    actions = fill_padding(torch.nan)
    dataset = FunctionDataset(lambda index: get_nested_item(index) | {"action": actions[index]})
    file = save_tensors(
        tmp_path / "a.npz", {"action": actions, "obs/seen": OBSERVATIONS, "obs/is_pad": IS_PAD, "task": TASK}
    )
    assert_examples_equal(open_tensors(dataset, wrap_robot()), fill_padding(0), NESTED_CONDITIONS)
    expected = train(init=wrap_robot(), data=(ACTIONS, NESTED_CONDITIONS), steps=2)
    for name, data in (("dataset", dataset), ("file", str(file))):
        assert has_same_weights(train(name, init=wrap_robot(), data=data, steps=2), expected)


def test_random_augmentations_are_deterministic():
    dataset = FunctionDataset(lambda index: torch.randn(2))
    assert torch.equal(open_tensors(dataset).data, open_tensors(dataset).data)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (TensorDataset(ACTIONS, OBSERVATIONS, LABELS), "does not say which part is the data"),
        (FunctionDataset(lambda index: {"action": ACTIONS[index]}), "no 'data' among action.*target="),
        (({"data": ACTIONS}, LABELS), "takes no others"),
        ((ACTIONS, TASK), "Strings need a name"),
        ((ACTIONS, {"task": TASK[:3]}), "needs 40 rows"),
        (TensorDataset(ACTIONS.long()), "must be floats"),
        (fill_padding(torch.nan), "not all finite"),
        (FunctionDataset(lambda index: torch.zeros(index + 1)), "numbers of one shape"),
        (
            FunctionDataset(lambda index: {"data": ACTIONS[index], "note": None}),
            "'note' must be a string, or numbers",
        ),
        (FunctionDataset(lambda index: {f"key {index}": 0.0}), "differ in their keys"),
        (FunctionDataset(lambda index: (ACTIONS[0], 1)[: index + 1]), "differ in how many parts"),
        (FunctionDataset(lambda index: torch.zeros(2**18), 2**20), "1,024 GiB, and at most 16 GiB"),
        (FunctionDataset(None, 10**12), "from 1 to 20,000,000 items"),
        (FunctionDataset(None, 0), "from 1 to"),
        (ChainDataset([]), "map-style"),
        (DataLoader(TensorDataset(ACTIONS)), "DataLoader's dataset"),
        ("missing.npy", "no file at"),
        ("table.csv", "not a file of tensors"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(WtaflowError, match=message):
        open_tensors(source)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pt"])
def test_named_arrays_are_loaded(tmp_path, suffix):
    def write_file(**content):
        return save_tensors(tmp_path / f"{'-'.join(content)}{suffix}", content)

    assert_examples_equal(open_tensors(write_file(anything=ACTIONS)), ACTIONS, None)
    assert_examples_equal(open_tensors(write_file(data=ACTIONS, labels=LABELS)), ACTIONS, LABELS)
    assert_examples_equal(
        open_tensors(write_file(action=ACTIONS, **CONDITIONS), wrap_robot()), ACTIONS, CONDITIONS
    )
    torch.testing.assert_close(read_conditions(write_file(labels=LABELS)), LABELS)
    torch.testing.assert_close(read_conditions(write_file(seen=OBSERVATIONS)), {"seen": OBSERVATIONS})


def test_unnamed_arrays_are_loaded(tmp_path):
    np.save(tmp_path / "a.npy", ACTIONS.double().numpy())
    np.savez(tmp_path / "a.npz", ACTIONS.numpy())
    torch.save(ACTIONS, tmp_path / "a.pt")
    for path in tmp_path.glob("a.*"):
        assert_examples_equal(open_tensors(path), ACTIONS, None)
        assert torch.equal(read_conditions(path).float(), ACTIONS)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_damaged_file_is_rejected(tmp_path, suffix, content):
    (path := tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(WtaflowError, match="is damaged"):
        open_tensors(path)


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_pickled_objects_are_rejected(tmp_path, suffix):
    with pytest.raises(WtaflowError, match="pickled objects"):
        open_tensors(save_tensors(tmp_path / f"a{suffix}", {"data": Path("a")}))


def test_subset_keeps_conditions():
    subset = open_tensors((ACTIONS, NESTED_CONDITIONS)).select_subset(np.array([39, 2]))
    obs = {"seen": OBSERVATIONS[[39, 2]], "is_pad": IS_PAD[[39, 2]]}
    assert_examples_equal(subset, ACTIONS[[39, 2]], {"obs": obs, "task": ["pour", "lift"]})


def test_flat_conditions_fingerprint_is_stable():
    digest = hashlib.sha256()
    for name, values in (("data", ACTIONS), ("seen", OBSERVATIONS), ("task", LABELS)):
        digest.update(repr((name, values.shape)).encode() + values.numpy().tobytes())
    assert open_tensors((ACTIONS, CONDITIONS)).compute_fingerprint() == digest.hexdigest()[:16]
