"""The training of the decoder, which samples a plant's quantized readings one at a time.

The runtime's kernel computes the features and does the sampling. This package has the network, its
likelihood, and the statistics and regressions that are fitted before training.

Tensors are (column, feature, batch). With the batch axis innermost, PyTorch runs the many small operations
several times as fast. A "value" is a quantized value, and a "step" the difference between consecutive ones.
"""
