"""The Flax NNX transformer, and Hugging Face weights for it."""
