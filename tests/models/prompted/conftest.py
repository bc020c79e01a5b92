"""Tiny random checkpoints for `clip`."""

import string

import pytest
import torch

_SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def _saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    letters = [letter + end for end in ("", "</w>") for letter in string.printable[:94]]
    words = {word: n for n, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    ends = {"bos_token_id": 188, "eos_token_id": 189, "pad_token_id": 189}
    config = transformers.CLIPConfig(
        text_config=_SMALL | ends | {"vocab_size": len(words)},
        vision_config=_SMALL | {"image_size": 32, "patch_size": 8},
        projection_dim=16,
    )
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    tokenizer = transformers.CLIPTokenizer(vocab=words, merges=[])
    torch.manual_seed(0)
    model = transformers.CLIPModel(config)
    return _saved(tmp_path_factory.mktemp("clip"), model, processor, tokenizer)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """Uncased, and with dropout and a pooler, as MiniLM is."""
    transformers = pytest.importorskip("transformers")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a photo of red green blue lime square ."
    vocabulary = {word: n for n, word in enumerate(words.split())}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), max_position_embeddings=16, **_SMALL
    )
    torch.manual_seed(0)
    model, tokenizer = transformers.BertModel(config), transformers.BertTokenizer(vocab=vocabulary)
    return _saved(tmp_path_factory.mktemp("bert"), model, tokenizer)
