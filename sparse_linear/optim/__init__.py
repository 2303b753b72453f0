"""Optimizers and clipping for models that mix dense and row-sparse gradients."""

from sparse_linear.optim._algorithms import SGD, Adagrad, Adam, AdamW
from sparse_linear.optim._clip import clip_grad_norm_, clip_grad_value_

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "clip_grad_norm_", "clip_grad_value_"]
