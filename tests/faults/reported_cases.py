"""Small programs of kinds that people report in public, each with its true cause. The labels are model-labelled.

The cases are in groups that look alike and have different causes.
"""

import struct

import torch
import torch.nn.functional as F

from tests.support import INF, NAN

# What a hint says when it gives that cause. A hint may name several.
CAUSES = {
    "one-based": r"run from 1|count from 1",
    "too few classes": r"classes|one was not counted",
    "size is ignored": r"marks entries to skip",
    "gaps": r"have gaps",
    "marker": r"marks (missing|labels to ignore|entries to ignore|a placeholder)",
    "padding": r"marks padding",
    "one too low": r"1 was taken from",
    "signed labels": r"are -1 and 1",
    "void": r"unlabelled pixels",
    "0 and 255": r"saved as 0 and 255",
    "tokens": r"tokens were added",
    "tokenizer": r"another tokenizer",
    "small table": r"too small|give the table",
    "raw ids": r"raw (node )?ids",
    "too long": r"sequence is longer",
    "empty slot": r"empty slot",
    "int16": r"stored as int16",
    "cast": r"cast to an integer",
    "uninitialised": r"uninitialised",
    "hash": r"unreduced hash",
    "logits": r"these are logits",
    "lengths": r"bags' lengths",
    "float16": r"float16",
    "other": r"$^",  # no hint describes it, so any would be wrong
}


def lookup(ids, rows, name="table"):
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Embedding(rows, 1))
    return model(torch.as_tensor(ids))


def classify(labels, classes):
    labels = torch.as_tensor(labels)
    return F.cross_entropy(torch.zeros(len(labels), classes, *labels.shape[1:]), labels)


def mask(*classes, patch):
    image = torch.tensor(classes).repeat(256)[:256].view(1, 16, 16).clone()
    image[0, 4:9, 6:10] = patch
    return image


def pick(index, size):
    return torch.zeros(size, 2)[torch.as_tensor(index)]


def gather(index, size):
    index = torch.as_tensor(index)
    return torch.zeros(len(index), size).gather(1, index)


def aggregate(targets, nodes):
    return torch.zeros(nodes, 1).index_add(0, torch.tensor(targets), torch.ones(len(targets), 1))


def bags(offsets):
    return F.embedding_bag(torch.arange(6), torch.ones(9, 2), torch.tensor(offsets))


def bce(probabilities, targets):
    return F.binary_cross_entropy(torch.tensor(probabilities), torch.tensor(targets))


def bits(number):
    return struct.unpack("<q", struct.pack("<d", number))[0]


# story: (cause, program)
CASES = {
    # A label equals the number of classes.
    "star ratings of 1 to 5": ("one-based", lambda: classify([1, 5, 3, 4, 2, 5, 1], 5)),
    "classes from a MATLAB file": ("one-based", lambda: classify([10, 1, 3, 9, 10, 2], 10)),
    "letters numbered 1 to 26": ("one-based", lambda: F.one_hot(torch.tensor([1, 26, 13]), 26)),
    "the background was not counted": ("too few classes", lambda: classify([0, 0, 2, 4, 1, 0, 3], 4)),
    "one output for two classes": ("too few classes", lambda: classify([0, 1, 1, 0], 1)),
    "a head for two, and a neutral class": ("too few classes", lambda: classify([2, 1, 1, 2], 2)),
    "the class count was the highest label": ("too few classes", lambda: F.one_hot(torch.arange(10), 9)),
    "void is the class after the last": ("size is ignored", lambda: classify(mask(0, 3, 18, patch=19), 19)),
    "tags padded with their number": ("padding", lambda: classify([[1, 2, 3, 3], [2, 1, 1, 3]], 3)),
    # Labels are well past the classes.
    "a head for 10 on 20 classes": ("too few classes", lambda: classify([3, 17, 0, 12, 19], 10)),
    "COCO's ids have gaps": ("gaps", lambda: classify([1, 44, 90, 85, 3], 80)),
    "only the digits 3 and 8": ("other", lambda: classify([3, 8, 8, 3], 2)),
    "grey levels for classes": ("other", lambda: classify(mask(0, 76, patch=150), 3)),
    # -1
    "tags padded with -1": ("padding", lambda: classify([[1, 0, 2, -1], [2, -1, -1, -1]], 3)),
    "ids padded with -1": ("padding", lambda: lookup([[4, 9, -1, -1], [7, 2, 5, -1]], 20)),
    "ids padded on the left": ("padding", lambda: lookup([[-1, -1, 4, 9], [-1, 7, 2, 5]], 20)),
    "neighbours padded with -1": ("padding", lambda: gather([[1, 2, -1], [0, -1, -1]], 5)),
    "an unlabelled test split": ("marker", lambda: classify([-1, -1, -1], 2)),
    "unlabelled nodes": ("marker", lambda: classify([0, -1, 6, 3, -1], 7)),
    "an unknown category's code": ("marker", lambda: lookup([3, -1, 11, 0], 12, "category")),
    "1 was taken off twice": ("one too low", lambda: classify([-1, 0, 3, 2, -1, 1], 5)),
    "ids less 1, with a padding of 0": ("one too low", lambda: lookup([5, -1, 8, 2], 30, "item")),
    "labels of -1 and 1": ("signed labels", lambda: classify([1, -1, -1, 1], 2)),
    "the last step of an empty sequence": ("other", lambda: gather([[2], [4], [-1], [1]], 5)),
    "a search that found nothing": ("other", lambda: aggregate([3, -1, 0], 6)),
    "the action before the first": ("other", lambda: gather([[-1], [0], [1]], 4)),
    "sentiments of -1, 0 and 1": ("one too low", lambda: classify([-1, 0, 1, 1, -1], 3)),
    "ids less 1, behind a start token of 0": ("one too low", lambda: lookup([[-1, 4, 9, 2], [-1, 7, 2, 5]], 20)),
    # Other negative values.
    "log-probabilities before the mask": ("marker", lambda: gather([[-100, 4], [2, 9]], 11)),
    "labels fed to the decoder": ("marker", lambda: lookup([[5, 8, -100, -100]], 32128, "shared")),
    "a smoothed loss by one_hot": ("marker", lambda: F.one_hot(torch.tensor([2, -100, 0]), 4)),
    "an image in the prompt": ("marker", lambda: gather([[1, 17, -200, 31]], 32)),
    "a missing value of -999": ("marker", lambda: lookup([4, -999, 2], 8, "week")),
    "relative distances with no shift": ("other", lambda: lookup([[0, -1, -2], [1, 0, -1], [2, 1, 0]], 5)),
    "a corpus stored as int16": ("int16", lambda: lookup(torch.tensor([[11, 40000, 50256]]).short().long(), 50257)),
    "a signed hash, reduced with fmod": ("other", lambda: lookup([17, -412, -9031], 10000)),
    # 255
    "the outlines in VOC": ("void", lambda: classify(mask(0, 15, patch=255), 21)),
    "void in a Dice loss": ("void", lambda: F.one_hot(mask(0, 1, 2, patch=255), 3)),
    "a binary mask from a PNG": ("0 and 255", lambda: classify(mask(0, patch=255), 2)),
    "a mask from a PNG, under a head for VOC": ("0 and 255", lambda: classify(mask(0, patch=255), 21)),
    "void beside the background alone": ("void", lambda: classify(mask(0, patch=255), 21)),
    "bytes in a table for ASCII": ("other", lambda: lookup([[72, 255, 255, 105]], 128)),
    # Ids just past a table.
    "a padding token for GPT-2": ("tokens", lambda: lookup([[11, 50257, 50257], [7, 9, 13]], 50257, "wte")),
    "special tokens for BERT": ("tokens", lambda: lookup([[101, 30523, 7, 30522]], 30522, "word_embeddings")),
    "a new token among the labels": ("tokens", lambda: classify([5, 32000, 9], 32000)),
    "a vocabulary that forgot <unk>": ("small table", lambda: lookup([[0, 7, 500, 31]], 500)),
    "users counted, with ids from 1": ("one-based", lambda: lookup([1, 943, 40], 943, "user_embedding")),
    "months of 1 to 12": ("one-based", lambda: lookup([3, 12, 7], 12, "month")),
    "the table's size was the highest id": ("small table", lambda: lookup([0, 1682, 9], 1682, "item")),
    "a third segment for BERT": ("small table", lambda: lookup([[0, 0, 1, 2, 2]], 2, "token_type_embeddings")),
    "one field has a new value": ("small table", lambda: lookup([[1, 40, 3, 2], [5, 41, 0, 7], [2, 40, 9, 9]], 40)),
    "a class for no condition": ("small table", lambda: lookup([3, 10, 0, 10], 10, "class_embedding")),
    # Ids far past a table.
    "an uncased model's ids in a cased one": ("tokenizer", lambda: lookup([[101, 30100, 7]], 28996, "word_embeddings")),
    "Llama 3's ids in Llama 2": ("tokenizer", lambda: lookup([[128000, 791, 4062]], 32000, "embed_tokens")),
    "films by their MovieLens ids": ("raw ids", lambda: lookup([1, 193609, 4896], 9724, "movie_embedding")),
    "edges by database keys": ("raw ids", lambda: aggregate([0, 702, 3, 915], 4)),
    "edges of the whole graph on a part": ("raw ids", lambda: aggregate([5, 2707, 1400, 9], 140)),
    "the size of the batch for that of the table": ("other", lambda: pick([3, 40, 57], 32)),
    # Positions.
    "a text past 512 positions": ("too long", lambda: lookup(torch.arange(520)[None], 512, "position_embeddings")),
    "RoBERTa's positions start at 2": ("too long", lambda: lookup(torch.arange(514)[None] + 2, 514)),
    "generation past the context": ("too long", lambda: lookup([[1024]], 1024, "wpe")),
    "a rotary table too short": ("too long", lambda: pick(torch.arange(40)[None], 32)),
    "every month in turn": ("one-based", lambda: lookup(torch.arange(1, 13), 12, "month")),
    "a part of speech with no row": ("small table", lambda: lookup([[3, 18, 2, 7]], 17, "pos_embedding")),
    "a diffusion step equals their number": ("other", lambda: pick([17, 1000, 430], 1000)),
    # The size itself, in a selection.
    "a ball with no neighbour": ("empty slot", lambda: pick([[1, 2, 3], [50, 50, 50], [4, 7, 7]], 50)),
    "a tree with too few neighbours": ("empty slot", lambda: pick([[1, 30, 30], [2, 5, 30], [4, 7, 8]], 30)),
    "a coordinate of exactly 1.0": ("other", lambda: pick([[1, 3], [8, 2]], 8)),
    "a length where its last index was meant": ("other", lambda: gather([[3], [5], [2]], 5)),
    "the same, repeated for each feature": ("other", lambda: gather([[3, 3, 3], [5, 5, 5]], 5)),
    # Huge values.
    "a bin from a NaN": ("cast", lambda: pick([2, -(2**63)], 10)),
    "a bin from a NaN, in 32 bits": ("cast", lambda: pick([2, -(2**31)], 10)),
    "a buffer from torch.empty": ("uninitialised", lambda: pick([bits(0.25)], 10)),
    "a hash that was not reduced": ("hash", lambda: lookup([-(2**61) + 12345, 2**59 + 77], 1000)),
    "a time stamp for an index": ("other", lambda: pick([1_700_000_000], 100)),
    # Values.
    "no sigmoid before the loss": ("logits", lambda: bce([2.3, -0.7], [1.0, 0.0])),
    "rounding past 1": ("other", lambda: bce([1.0000002], [1.0])),
    "targets of 0 and 255": ("other", lambda: bce([0.5], [255.0])),
    "sampling from log-probabilities": ("logits", lambda: torch.tensor([-2.3, -0.1]).multinomial(1)),
    "sampling after a float16 overflow": ("float16", lambda: torch.tensor([INF, 1]).half().softmax(0).multinomial(1)),
    "sampling from a wholly masked row": ("other", lambda: torch.tensor([NAN, NAN]).multinomial(1)),
    "lengths for offsets": ("lengths", lambda: bags([0, 4, 2])),
    "offsets of a larger batch": ("other", lambda: bags([0, 4, 9])),
}
