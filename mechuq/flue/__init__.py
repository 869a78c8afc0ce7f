"""FLUE: an uncertainty for every token, from mixtures of late layers in the pass that generates it.

paper    the method in plain TransformerLens hooks: start here
layers   which layers to mix
tuned    `TunedLens`, which translates a layer's state into the last layer's
sampler  `sample_layers`, the same from the passes that generate an answer, and its result
figure   its figures, which need no torch
"""
