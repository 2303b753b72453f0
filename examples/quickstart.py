"""Learns which package of Python's standard library a passage of code comes from.

It needs scikit-learn, and downloads nothing. To train on your own files and compare the speed with
nn.Linear's, run text_classifier.py --help.
"""

import numpy as np
import text_data
import torch
from sklearn.feature_extraction.text import TfidfTransformer
from torch import nn

import sparse_linear as sl

torch.manual_seed(0)

# x is a SciPy sparse matrix with a row for each passage and a column for each word or word pair.
corpus = text_data.standard_library()
weighting = TfidfTransformer(sublinear_tf=True).fit(corpus.counts[corpus.train])
x = weighting.transform(corpus.counts).astype(np.float32)
labels = torch.as_tensor(corpus.labels, dtype=torch.int64)
print(f"{x.shape[0]:,} passages, {x.shape[1]:,} features")

model = nn.Sequential(
    sl.SparseLinear(x.shape[1], 64),  # in place of nn.Linear
    nn.ReLU(),
    nn.Linear(64, len(text_data.PACKAGES)),
)
# This gives torch.optim.AdamW's result, but a step visits only the words that its batch has.
optimizer = sl.optim.AdamW(model.parameters(), lr=0.01, updates="deferred")

dataset = sl.data.SparseDataset(x[corpus.train], labels[corpus.train])
loader = sl.data.SparseLoader(dataset, batch_size=64, shuffle=True)
for epoch in range(1, 5):
    for batch, targets in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), targets)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

model.eval()
with torch.no_grad():
    predicted = model(x[corpus.test]).argmax(1)  # the layer takes a SciPy matrix as it is
print(f"held-out accuracy: {(predicted == labels[corpus.test]).float().mean():.3f}")
